"""Mapping an array with named axes, as microscopy formats store it, to frames."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from tasks.formats.pixels import OpenImage, Pixels, normalize_dtype
from tasks.runtime.errors import InputError


def check_image_count(path: Path, image_count: int) -> None:
    """Raise InputError unless `path` contains exactly one scene, position or series."""
    if image_count == 0:
        raise InputError(f"{path} contains no image. Replace or remove it.")
    if image_count > 1:
        raise InputError(
            f"{path} contains {image_count:,} separate images. "
            "Save each as one file: bfconvert FILE FILE_%s.ome.tif"
        )


def open_named_array(sizes: Mapping[str, int], read_array: Callable[[], Pixels]) -> OpenImage:
    """Return the undecoded image of an array whose axes have `sizes`, in stored order.

    "X" is the width, and "Y" the height; a vertical section or line scan has "Z" or "T" instead. "S" is RGB
    if its size is 3. All other axes are flattened to frames, in stored order.
    """
    row_axis = next((axis for axis in "YZT" if axis in sizes), None)
    if row_axis is None or "X" not in sizes:
        raise ValueError(f"its axes ({', '.join(sizes)}) contain no image plane")
    color_count = 3 if sizes.get("S") == 3 else 1
    frame_axes = ["S", row_axis, "X"] if color_count == 3 else [row_axis, "X"]
    height = sizes[row_axis]
    width = sizes["X"]

    def decode() -> Pixels:
        values = read_array().reshape(tuple(sizes.values()))
        values = np.moveaxis(values, list(map(list(sizes).index, frame_axes)), range(-len(frame_axes), 0))
        return normalize_dtype(values.reshape(-1, color_count, height, width))

    frame_count = math.prod(size for axis, size in sizes.items() if axis not in frame_axes)
    return OpenImage(frame_count, height, width, decode)
