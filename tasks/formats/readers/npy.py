"""Reading NumPy's .npy files."""

from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tasks.formats.pixels import OpenImage, normalize_dtype
from tasks.runtime.errors import InputError


@contextmanager
def open_file(path: Path) -> Generator[OpenImage]:
    """Yield the undecoded array. The format has no axis names, so only unambiguous shapes are accepted."""
    values = np.load(path, mmap_mode="r")
    match values.shape:
        case (_, _):
            frames = values[None, None]
        case (height, _, 1 | 3) if height > 4:
            frames = values.transpose(2, 0, 1)[None]
        case (frame_count, height, width) if width >= min(frame_count, height):
            frames = values[:, None]
        case shape:
            raise InputError(
                f"{path} has the shape {shape}, and a .npy file does not name its axes. "
                "Save it as (height, width), (height, width, 3) or (frames, height, width)."
            )
    yield OpenImage(len(frames), frames.shape[2], frames.shape[3], lambda: normalize_dtype(np.array(frames)))
