"""Decoding a sample's files into one stack at full size."""

from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tasks.data.resize import resize_frames
from tasks.formats.images import open_image
from tasks.formats.limits import check_dimensions
from tasks.formats.memory import MemoryImage
from tasks.formats.pixels import Pixels, normalize_dtype
from tasks.runtime.errors import InputError


class Stack(NamedTuple):
    pixels: Pixels  # (frames, height, width); 1 frame for a grey image and 3 for a color image
    is_single_image: bool
    has_discarded_color: bool  # True if color frames were converted to grey.
    patient: str | None


def decode_stack(files: Sequence[Path] | MemoryImage) -> Stack:
    """Decode `files` into one C-contiguous stack, or raise an InputError with one line per invalid file.

    Bands of a lower resolution are resampled to the size of the largest.
    """
    if isinstance(files, MemoryImage):
        return _join_frames([_validate_frames(normalize_dtype(files.frames), files)], None)
    pixels_by_path: dict[Path, Pixels] = {}
    problems = []
    patient = None
    for path in files:
        try:
            with open_image(path) as image:
                if len(files) > 1:
                    check_dimensions(path.parent, len(files) * image.frame_count, image.height, image.width)
                pixels_by_path[path] = _validate_frames(image.decode(), path)
                patient = patient or image.patient
        except InputError as error:
            problems.append(str(error))
    if problems:
        raise InputError("\n".join(dict.fromkeys(problems)))

    largest_path = max(files, key=lambda path: pixels_by_path[path][0, 0].size)
    largest_pixels = pixels_by_path[largest_path]
    height, width = largest_pixels.shape[2:]
    check_dimensions(files[0].parent, sum(len(pixels_by_path[path]) for path in files), height, width)
    for path, pixels in pixels_by_path.items():
        if not _can_join(pixels, largest_pixels):
            raise InputError(
                f"{path} is {_format_dimensions(pixels)}, but {largest_path.name} of the same sample is "
                f"{_format_dimensions(largest_pixels)}. Replace it or, if these are separate images in a "
                "subdirectory, pass --subfolders images."
            )
    return _join_frames([pixels_by_path[path] for path in files], patient)


def _validate_frames(frames: Pixels, source: Path | MemoryImage) -> Pixels:
    if frames.dtype.kind == "f" and not np.isfinite(frames).all():
        raise InputError(f"{source} holds NaN or infinite values. Replace them with finite values.")
    return _collapse_grey_rgb(frames)


def _join_frames(parts: Sequence[Pixels], patient: str | None) -> Stack:
    """Return the stack of `parts`, each of shape (frames, colors, height, width), at the largest size."""
    is_single_image = len(parts) == len(parts[0]) == 1
    if is_single_image:
        return Stack(np.ascontiguousarray(parts[0][0]), is_single_image, False, patient)
    height, width = max(parts, key=lambda pixels: pixels[0, 0].size).shape[2:]
    resized_parts = []
    for pixels in parts:
        # The maximum over RGB recovers the measured value of a channel that was exported in blue or green.
        frames: Pixels = reduce(np.maximum, pixels.swapaxes(0, 1))
        resized_parts.append(
            frames if frames.shape[1:] == (height, width) else resize_frames(frames, height, width)
        )
    has_discarded_color = any(pixels.shape[1] == 3 for pixels in parts)
    return Stack(
        np.ascontiguousarray(np.concatenate(resized_parts)), is_single_image, has_discarded_color, patient
    )


def _can_join(pixels: Pixels, largest_pixels: Pixels) -> bool:
    """Return whether both have one bit depth, and one size or are grey bands that cover the same area."""
    if pixels.itemsize != largest_pixels.itemsize:
        return False
    if pixels.shape[2:] == largest_pixels.shape[2:]:
        return True
    _, color_count, height, width = pixels.shape
    _, largest_color_count, largest_height, largest_width = largest_pixels.shape
    # One scale factor must give both sides, to within the rounding of each to whole pixels.
    has_same_aspect = abs(height * largest_width - width * largest_height) < max(
        largest_height, largest_width
    )
    return bool(color_count == largest_color_count == 1 and has_same_aspect)


def _format_dimensions(pixels: Pixels) -> str:
    return f"{pixels.shape[-1]} × {pixels.shape[-2]} px of {8 * pixels.itemsize} bits"


def _collapse_grey_rgb(frames: Pixels) -> Pixels:
    """Return `frames` with one color channel if all three are equal, and otherwise unchanged."""
    if frames.shape[1] == 1:
        return frames
    # Test the middle row first: it is sufficient for nearly every color image.
    for region in (frames[:, :, frames.shape[2] // 2], frames):
        if (region[:, :1] != region[:, 1:]).any():
            return frames
    return frames[:, :1]
