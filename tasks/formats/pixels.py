"""The pixel layout common to all formats: orientation applied, no alpha channel, frame axis first."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

type Pixels = NDArray[Any]  # uint8, uint16, int16 or float32


class OpenImage(NamedTuple):
    """The dimensions from a file's header, and a function that decodes the file while it is open."""

    frame_count: int  # A color image is one frame.
    height: int
    width: int
    decode: Callable[[], Pixels]  # Returns (frames, 1 or 3 color channels, height, width).
    patient: str | None = None


def normalize_dtype(values: Pixels) -> Pixels:
    """Return 8- and 16-bit integers in native byte order, booleans as uint8, and all else as float32."""
    if values.dtype.kind == "b":
        return values.astype(np.uint8) * np.uint8(255)
    if values.dtype.kind not in "uif":
        raise ValueError(f"it contains {values.dtype} values, not real numbers")
    if values.dtype.kind == "f" or values.dtype.itemsize > 2:
        with np.errstate(over="ignore"):
            return values.astype(np.float32, copy=False)
    return values.astype(np.int16 if values.dtype.kind == "i" else f"u{values.dtype.itemsize}", copy=False)


def normalize_physical_values(values: Pixels) -> Pixels:
    """Return uint8 `values` unchanged, and all others as float32.

    In medical formats, the stored type and the rescale factors vary between the files of one dataset.
    """
    values = normalize_dtype(values)
    return values if values.dtype == np.uint8 else values.astype(np.float32, copy=False)


def apply_orientation(values: Pixels, orientation: int) -> Pixels:
    """Apply an EXIF or TIFF orientation, 1 to 8, to the last two axes."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(-1, -2)
    if orientation in (2, 3, 6, 7):
        values = values[..., ::-1]
    if orientation in (3, 4, 7, 8):
        values = values[..., ::-1, :]
    return values


def flatten_alpha(values: Pixels) -> Pixels:
    """Composite integer `values` of shape (frames, colors + alpha, height, width) over black."""
    colors = values[:, :-1]
    alpha = values[:, -1:]
    if alpha.min() == alpha.max():
        return colors
    if not colors.any():
        # A black drawing on a transparent background would become blank: only its alpha has content.
        return alpha
    composited: Pixels = np.rint(colors * (alpha / np.float32(np.iinfo(alpha.dtype).max)))
    return composited.astype(values.dtype)
