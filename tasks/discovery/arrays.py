"""The manifest of samples that a caller passes in a list: arrays, Pillow images or paths."""

import re
import tempfile
from collections.abc import Collection, Generator
from contextlib import contextmanager, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from tasks.discovery.layout import Layout
from tasks.discovery.sample import Listing, Sample
from tasks.discovery.scan import Manifest, create_manifest, list_source_samples
from tasks.formats.encoding import Encoding
from tasks.formats.memory import convert_to_image
from tasks.runtime.errors import InputError
from tasks.runtime.text import format_list


def list_given_samples(
    items: Collection[Any] | Image.Image,
    labels: Collection[object] | None = None,
    groups: Collection[object] | None = None,
    layout: Layout | None = None,
    encoding: Encoding | None = None,
) -> Manifest:
    """Return the manifest of `items`, in their order. Labels and groups are taken as they are, as text.

    A sample's id is its index. A labelled path is its own id, so that groups can be inferred from names.
    """
    items = [items] if isinstance(items, Image.Image) else items
    is_path_list = all(isinstance(item, str | PathLike) for item in items)
    if not len(items):
        raise InputError("There are no samples. Pass one array for each image or stack.")
    shape = items.shape if isinstance(items, np.ndarray) and items.dtype.kind in "buif" else None
    if shape and (len(shape) < 3 or shape[2:] in ((1,), (3,), (4,))):
        raise InputError(f"An array of shape {shape} is not a list of images. For one image, pass [image].")
    listing = Listing(layout or Layout(), labels is not None, encoding)
    listing.description.sources["files"] = "the list of samples"
    samples: dict[str, Sample] = {}
    columns = _format_values(labels, "label", len(items)), _format_values(groups, "group", len(items))
    for index, (item, label, group) in enumerate(zip(items, *columns, strict=True)):
        if is_path_list:
            sample = _find_sample(Path(item), encoding)
            sample = replace(
                sample, id=Path(item).as_posix() if label else str(index), label=label, group=group
            )
        else:
            sample = Sample(str(index), (), label, group, image=convert_to_image(item, index))
        if samples.setdefault(sample.id, sample) != sample:
            raise InputError(f"{sample.id} is listed twice, with different labels or groups. Keep one.")
    return create_manifest(Path("The data"), list(samples.values()), [], listing, encoding)


def _find_sample(path: Path, encoding: Encoding | None) -> Sample:
    listing = Listing(Layout(subfolders=None if encoding else "frames"), False, encoding)
    samples = list_source_samples(path, listing)
    if len(samples) != 1 or listing.diagnostics.problems:
        raise InputError(f"{path} is not one sample. List files, or directories of frames.")
    return samples[0]


def _format_values(values: Collection[object] | None, noun: str, count: int) -> list[str | None]:
    if values is None:
        return [None] * count
    if len(values) != count:
        raise InputError(
            f"There are {count:,} samples, but {len(values):,} {noun}s. Pass one {noun} per sample."
        )
    for index, value in enumerate(values):
        if value is None or str(value) in ("", "<NA>") or value != value:  # NaN differs from itself.
            raise InputError(f"Sample {index} has no {noun}. Give each sample one.")
    return list(map(str, values))


def has_paths(samples: Collection[object]) -> bool:
    return len(samples) > 0 and all(isinstance(sample, str | PathLike) for sample in samples)


@contextmanager
def stage_arrays(
    samples: Collection[ArrayLike | PathLike[str]], **columns: Collection[object] | None
) -> Generator[Path]:
    """Yield the path of a temporary label table of `samples`, arrays or paths, with `columns` as text.

    In an InputError raised inside the block, each staged file's path is replaced by the sample's index.
    """
    is_path_list = has_paths(samples)
    if (
        not is_path_list
        and isinstance(samples, np.ndarray)
        and (samples.ndim < 3 or samples.shape[2:] in ((1,), (3,), (4,)))
    ):
        raise InputError(
            f"An array of shape {samples.shape} is not a list of images. For one image, pass [image]."
        )
    if not len(samples):
        raise InputError("There are no samples. Pass one array for each image or stack.")
    table = {"path": [f"{index:07}.npy" for index in range(len(samples))]}
    if is_path_list:
        table["path"] = [str(Path(str(path)).absolute()) for path in samples]
        if missing_paths := [path for path in table["path"] if not Path(path).exists()]:
            raise InputError(f"Not found: {format_list(missing_paths)}. Correct the paths.")
    for name, values in columns.items():
        if values is not None:
            if len(values) != len(samples):
                raise InputError(
                    f"There are {len(samples):,} samples, but {len(values):,} {name}s. "
                    f"Pass one {name} per sample."
                )
            # NaN is the one value that differs from itself.
            if missing := [
                row
                for row, value in enumerate(values)
                if value is None or str(value) == "<NA>" or value != value
            ]:
                raise InputError(f"Sample {missing[0]} has no {name}. Give each sample one.")
            table[name] = list(map(str, values))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        for index, sample in enumerate([] if is_path_list else samples):
            np.save(
                Path(temporary_directory, table["path"][index]),
                _convert_to_array(sample, index),
                allow_pickle=False,
            )
        pq.write_table(pa.table(table), table_path := Path(temporary_directory, "samples.parquet"))
        try:
            yield table_path
        except InputError as error:
            error.args = (
                re.sub(rf"{re.escape(temporary_directory)}.0*(\d+)\.npy", r"Sample \1", str(error)),
            )
            raise


def _convert_to_array(sample: object, index: int) -> NDArray[np.generic]:
    with suppress(ValueError):  # Rows of unequal length.
        array = np.asarray(sample)
        if array.dtype.kind in "buif" and array.ndim in (2, 3) and array.size:
            return array
    raise InputError(
        f"Sample {index} is not a numeric array with the shape (height, width), (height, width, 3) "
        "or (frames, height, width). For files, pass only paths."
    )
