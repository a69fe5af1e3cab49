"""The metadata of a sample, which is retained after its full-size pixels are released."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tasks.data.color_mode import ColorMode
from tasks.data.decoding import decode_stack
from tasks.data.resize import Shape, resize_stack
from tasks.formats.encoding import Encoding, compute_frame_ranges
from tasks.formats.memory import MemoryImage
from tasks.formats.pixels import Pixels
from tasks.runtime.errors import InputError
from tasks.runtime.text import format_count


class SampleFormat(NamedTuple):
    """The properties that must be equal for all samples of a dataset."""

    frame_count: int  # 3 for a single image
    bits: int
    is_single_image: bool

    def __str__(self) -> str:
        content = "one picture" if self.is_single_image else format_count(self.frame_count, "frame")
        return f"{content} of {self.bits} bits"


class SampleMetadata(NamedTuple):
    format: SampleFormat
    size: tuple[int, int]  # width and height in px
    digest: str
    color_mode: ColorMode | None  # None if blank; a stack has distinct frames, so it counts as colour
    has_discarded_color: bool
    ranges: NDArray[np.float32] | None  # from `compute_frame_ranges`; 8-bit values need none
    patient: str | None


def read_sample(
    shapes: Sequence[Shape], files: Sequence[str] | MemoryImage
) -> tuple[SampleMetadata, list[Pixels]] | str:
    """Return the metadata and the stack in each of `shapes`, or the problems as lines of text.

    A grey image keeps its single frame. `files` are strings, which pickle much faster than paths.
    """
    try:
        source = files if isinstance(files, MemoryImage) else list(map(Path, files))
        pixels, is_single_image, has_discarded_color, patient = decode_stack(source)
    except InputError as error:
        return str(error)
    digest = hashlib.sha256(f"{pixels.shape}{pixels.dtype.str}".encode())
    digest.update(pixels.data)
    frame_count, height, width = pixels.shape
    color_mode: ColorMode = "grey" if frame_count == 1 else "color"
    metadata = SampleMetadata(
        SampleFormat(3 if is_single_image else frame_count, 8 * pixels.itemsize, is_single_image),
        (width, height),
        digest.hexdigest()[:32],
        None if pixels.min() == pixels.max() else color_mode,
        has_discarded_color,
        None if pixels.dtype == np.uint8 else compute_frame_ranges(pixels),
        patient,
    )
    return metadata, [resize_stack(pixels, shape) for shape in shapes]


def find_format_mismatches(
    formats: Sequence[SampleFormat], reference_encoding: Encoding | None
) -> dict[int, str]:
    """Return an error message, keyed by index, for each of `formats` that is not the expected format.

    The expected format is that of `reference_encoding` if it is given, and otherwise the most common one.
    """
    if reference_encoding:
        expected = SampleFormat(
            reference_encoding.channels, reference_encoding.bits, reference_encoding.kind == "image"
        )
        expectation = f"the run was trained on {expected}"
    else:
        expected, count = max(Counter(formats).items(), key=lambda item: (item[1], item[0]))
        expectation = f"the most common format ({count:,} of {len(formats):,} samples) is {expected}"
    # A run that treats RGB as three channels must accept RGB images.
    accepted = {expected, expected._replace(is_single_image=True)} if reference_encoding else {expected}
    return {
        index: f"has {sample_format}; {expectation}. Remove it, or convert it to that format."
        for index, sample_format in enumerate(formats)
        if sample_format not in accepted
    }
