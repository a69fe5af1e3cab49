"""Reading OME-Zarr directories."""

from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from tasks.formats.axes import check_image_count, open_named_array
from tasks.formats.pixels import OpenImage
from tasks.runtime.errors import InputError


@contextmanager
def open_file(path: Path) -> Generator[OpenImage]:
    """Yield the undecoded image at full resolution."""
    image_path = path
    metadata = _read_metadata(path)
    if "plate" in metadata or "well" in metadata:
        raise InputError(
            f"{path} is an OME-Zarr plate or well. Pass a sheet that lists the directory of each field."
        )
    if "bioformats2raw.layout" in metadata and "multiscales" not in metadata:
        check_image_count(path, sum(child.name.isdecimal() for child in path.iterdir()))
        image_path = path / "0"
        metadata = _read_metadata(image_path)
    if not metadata.get("multiscales"):
        raise InputError(
            f"{path} is a Zarr store without OME image metadata (multiscales). "
            "Save each sample as OME-Zarr, TIFF or .npy."
        )
    multiscale = metadata["multiscales"][0]
    array = zarr.open_array(image_path, path=multiscale["datasets"][0]["path"], mode="r")
    # Axes are objects since version 0.4, names in 0.3, and implicit before.
    names = [(axis if isinstance(axis, str) else axis["name"]).upper() for axis in multiscale.get("axes", ())]
    if not {"Y", "X"} <= set(names):
        names = list("TCZYX"[-array.ndim :])
    yield open_named_array(dict(zip(names, array.shape, strict=True)), lambda: np.asarray(array[...]))


def _read_metadata(path: Path) -> dict[str, Any]:
    attributes: dict[str, Any] = zarr.open(path, mode="r").attrs.asdict()
    return dict(attributes.get("ome", attributes))  # Version 0.5 added the "ome" key.
