"""Recognizing masks and thumbnails by their pixels. Unreadable files are reported when they are decoded."""

from pathlib import Path

import numpy as np

from tasks.formats.images import open_image
from tasks.runtime.errors import InputError

_MAX_MASK_LEVELS = 16


def is_mask(path: Path) -> bool:
    """Return whether the image consists of constant regions, or is binary except for JPEG artifacts."""
    try:
        with open_image(path) as image:
            pixels = image.decode()  # (frames, colors, height, width)
    except InputError:
        return False
    values = pixels[len(pixels) // 2].max(0).astype(np.float32)
    if path.suffix.lower() in (".jpg", ".jpeg"):
        return bool(((values < 16) | (values > 239)).mean() > 0.97)
    level_count = len(np.unique(values))
    if level_count <= 2 or min(values.shape) < 2:
        return level_count <= 2
    is_constant = (values[1:, 1:] == values[:-1, 1:]) & (values[1:, 1:] == values[1:, :-1])
    # Unlike in a dim channel or a photo on black, the foreground is constant too.
    foreground_fraction = is_constant[values[1:, 1:] != 0].sum() / (values != 0).sum()
    if level_count <= _MAX_MASK_LEVELS:
        return bool(is_constant.mean() > 0.5 and foreground_fraction > 0.25)
    return bool(is_constant.mean() > 0.9 and foreground_fraction > 0.5)  # An instance mask.


def is_smaller(path: Path, original_path: Path) -> bool:
    try:
        with open_image(path) as image, open_image(original_path) as original:
            return image.width < original.width
    except InputError:
        return False
