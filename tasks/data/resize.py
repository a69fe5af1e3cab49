"""Resizing a stack of any size to a square."""

from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from tasks.formats.pixels import Pixels

# Pillow modes with one to four independent 8-bit bands.
_BAND_MODES = "L", "La", "RGB", "CMYK"


class Shape(NamedTuple):
    size: int  # px, of each side
    fit: Literal["pad", "squash"]


def resize_stack(stack: Pixels, shape: Shape) -> Pixels:
    """Resize (frames, height, width) to (frames, size, size) with antialiasing, preserving the dtype.

    "pad" preserves the aspect ratio and fills each frame's margins with the median of its edge pixels,
    which extends both dark and bright backgrounds.
    """
    size = shape.size
    height, width = get_inner_size(stack.shape[1], stack.shape[2], shape)
    resized = resize_frames(stack, height, width)
    if height == width == size:
        return resized

    edge_pixels = np.concatenate([resized[:, 0], resized[:, -1], resized[:, :, 0], resized[:, :, -1]], axis=1)
    square = np.empty((len(stack), size, size), stack.dtype)
    square[:] = np.sort(edge_pixels, axis=1)[:, height + width, None, None]
    top = (size - height) // 2
    left = (size - width) // 2
    square[:, top : top + height, left : left + width] = resized
    return square


def get_inner_size(height: int, width: int, shape: Shape) -> tuple[int, int]:
    """Return the height and the width that an image has inside `shape`, without the margins."""
    if shape.fit == "squash":
        return shape.size, shape.size
    longer_side = max(height, width)
    return max(1, round(height * shape.size / longer_side)), max(1, round(width * shape.size / longer_side))


def resize_frames(stack: Pixels, height: int, width: int) -> Pixels:
    """Resize each frame of `stack` to (height, width) with a linear filter, preserving the dtype."""

    def resize_image(image: Image.Image) -> Image.Image:
        # Pillow widens the filter when downscaling, and a bilinear filter never exceeds the input range.
        return image.resize((width, height), Image.Resampling.BILINEAR)

    if stack.dtype != np.uint8:
        floats = np.array([resize_image(Image.fromarray(frame.astype(np.float32))) for frame in stack])
        return floats if stack.dtype == np.float32 else np.rint(floats).astype(stack.dtype)
    # Resizing four frames as the bands of one image takes a third less time.
    frames = list(map(Image.fromarray, stack))
    groups = (frames[start : start + len(_BAND_MODES)] for start in range(0, len(frames), len(_BAND_MODES)))
    images = (resize_image(Image.merge(_BAND_MODES[len(bands) - 1], bands)) for bands in groups)
    return np.array([band for image in images for band in image.split()])
