"""Size limits. Each exceeds realistic use, and rejects invalid input before it exhausts memory."""

from pathlib import Path

from tasks.runtime.errors import InputError

MAX_PIXELS = 120_000_000  # in one frame
MAX_FRAMES = 1_024
MAX_VALUES = 1_000_000_000  # frames × pixels, in one sample
MAX_CLASSES = 10_000


def check_dimensions(path: Path | str, frame_count: int, height: int, width: int) -> None:
    """Raise InputError if the dimensions in the header of `path` are zero or exceed a limit."""
    size = f"{width:,} × {height:,} px"
    if min(frame_count, height, width) < 1:
        raise InputError(f"{path} has no pixels. Replace or remove it.")
    if height * width > MAX_PIXELS:
        raise InputError(f"{path} is {size}; the limit is {MAX_PIXELS:,} pixels. Tile or downscale it.")
    if frame_count > MAX_FRAMES:
        raise InputError(
            f"{path} has {frame_count:,} frames; the limit is {MAX_FRAMES:,}. Remove some frames."
        )
    if frame_count * height * width > MAX_VALUES:
        raise InputError(
            f"{path} has {frame_count:,} frames of {size}; the limit is {MAX_VALUES:,} values. Downscale it."
        )
