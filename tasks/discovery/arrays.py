"""The manifest of samples that a caller passes in a list: arrays, Pillow images or paths."""

from collections.abc import Collection
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tasks.discovery.layout import Layout
from tasks.discovery.sample import Listing, Sample
from tasks.discovery.scan import Manifest, create_manifest, list_source_samples
from tasks.formats.encoding import Encoding
from tasks.formats.memory import convert_to_image
from tasks.runtime.errors import InputError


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
            sample_id = Path(item).as_posix() if label else str(index)
            sample = replace(_find_sample(Path(item), encoding), id=sample_id, label=label, group=group)
        else:
            sample = Sample(str(index), (), label, group, image=convert_to_image(item, index))
        if samples.setdefault(sample.id, sample) != sample:
            raise InputError(f"{sample.id} is listed twice, with different labels or groups. Keep one.")
    return create_manifest(Path("The data"), list(samples.values()), listing)


def _find_sample(path: Path, encoding: Encoding | None) -> Sample:
    listing = Listing(Layout(subfolders=None if encoding else "frames"), False, encoding)
    samples = list_source_samples(path, listing)
    if len(samples) != 1 or listing.problems:
        raise InputError(f"{path} is not one sample. List files, or directories of frames.")
    return samples[0]


def _format_values(values: Collection[object] | None, noun: str, count: int) -> list[str | None]:
    if values is None:
        return [None] * count
    if len(values) != count:
        raise InputError(f"There are {count:,} samples, but {len(values):,} {noun}s. Pass one per sample.")
    for index, value in enumerate(values):
        if value is None or str(value) in ("", "<NA>") or value != value:  # NaN differs from itself.
            raise InputError(f"Sample {index} has no {noun}. Give each sample one.")
    return list(map(str, values))
