"""Reading NumPy's .npy files."""

from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tasks.formats.pixels import OpenImage, Pixels, normalize_dtype
from tasks.runtime.errors import InputError


@contextmanager
def open_file(path: Path) -> Generator[OpenImage]:
    """Yield the undecoded array."""
    frames = arrange_frames(np.load(path, mmap_mode="r"), str(path))
    yield OpenImage(len(frames), frames.shape[2], frames.shape[3], lambda: normalize_dtype(np.array(frames)))


def arrange_frames(values: Pixels, name: str) -> Pixels:
    """Return a view of shape (frames, colors, height, width). Only unambiguous shapes are accepted."""
    match values.shape:
        case (_, _):
            return values[None, None]
        case (height, _, 1 | 3) if height > 4:
            return values.transpose(2, 0, 1)[None]
        case (frame_count, height, width) if width >= min(frame_count, height):
            return values[:, None]
    raise InputError(
        f"{name} has the shape {values.shape}, and an array does not name its axes. "
        "Convert it to (height, width), (height, width, 3) or (frames, height, width)."
    )
