"""The frames of multi-file samples: their names, and one order and depth for all samples."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import replace

from tasks.discovery.sample import Listing, Sample
from tasks.formats.encoding import Encoding
from tasks.formats.limits import MAX_FRAMES
from tasks.formats.registry import DICOM, find_reader_by_name
from tasks.runtime.text import find_majority, format_list

_BAND_PATTERN = re.compile(r"(?:^|[\W_])(?:B|[Bb]and[ _-]?)\d{1,2}(?:_\d+m)?$")  # B02, B02_10m or band_2
WORD_PATTERN = re.compile(r"\d+|[^\W\d_]+")
# A UUID has a fixed length, so it can be separated from the channel number before it.
_UUID_PATTERN = re.compile(r"(?i)[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|[\da-f]{32}(?![\da-f])")


def strip_identifier(name: str) -> str:
    """Return `name` without UUIDs."""
    return _UUID_PATTERN.sub("", name) if len(name) > 32 else name


def get_frame_names(sample: Sample) -> tuple[str, ...]:
    """Return the parts of the column or file names that differ: ("1", "2") for A_w01.tif and A_w02.tif."""
    return _strip_common_words(sample.channels or [path.stem for path in sample.files])


def _strip_common_words(names: Sequence[str]) -> tuple[str, ...]:
    stems = list(map(strip_identifier, names))
    words = [
        [str(int(word)) if word.isdecimal() else word for word in WORD_PATTERN.findall(stem.casefold())]
        for stem in (stems if len(set(stems)) == len(stems) else names)
    ]
    constant_indices = {
        index for index, column in enumerate(zip(*words, strict=False)) if len(set(column)) == 1
    }
    return tuple(
        " ".join(word for index, word in enumerate(name) if index not in constant_indices) for name in words
    )


def _is_dicom(sample: Sample) -> bool:
    return find_reader_by_name(sample.files[0].name) in (DICOM, None)


def is_numbered(sample: Sample) -> bool:
    """Return whether `sample` is a directory whose frame names are numbers, but not of bands or slices."""
    return (
        sample.is_directory
        and not _is_dicom(sample)
        and all(map(str.isdecimal, get_frame_names(sample)))
        and not all(_BAND_PATTERN.search(path.stem) for path in sample.files)
    )


def match_channels(
    samples: list[Sample], listing: Listing, encoding: Encoding | None
) -> tuple[list[Sample], tuple[str, ...]]:
    """Return `samples` with their files in the order of the expected names, and those names.

    The names are those of --channels, or else of the run's `encoding`, or else of most samples.
    """
    names_by_id = {s.id: get_frame_names(s) for s in samples if len(s.files) > 1 and not s.is_series}
    option = listing.layout.channels
    required = _strip_common_words(option.split(",")) if option else encoding and encoding.channel_names
    expected = required or find_majority(list(names_by_id.values())) or ()
    if option and not (names_by_id and len(expected) > 1):
        listing.diagnostics.problems.append("--channels needs several names, and one file for each of them.")
    if len(set(expected)) < max(2, len(expected)):
        return samples, ()
    matched = []
    for sample in samples:
        names = names_by_id.get(sample.id, expected)
        is_comparable = option or len(names) == len(expected)  # Decoding reports another frame count.
        can_select = is_comparable or (required and sample.channels)
        # A camera's counter can start at any value.
        is_counter = (
            not option and sample.is_directory and _is_consecutive(names) and _is_consecutive(expected)
        )
        if names != expected and can_select and set(expected) <= set(names):
            sample = replace(sample, files=tuple(sample.files[names.index(name)] for name in expected))
        elif names != expected and is_comparable and not is_counter:
            reference = "--channels has" if option else "the run has" if required else "most samples have"
            remedy = f"If they are the same, in this order, pass --channels '{','.join(names)}'."
            listing.diagnostics.problems.append(
                f"{sample.display_path} has the frames {format_list(names, 20)}; {reference} "
                f"{format_list(expected, 20)}. {remedy if required else 'Rename its files or remove it.'}"
            )
        matched.append(sample)
    return matched, expected if names_by_id else ()


def _is_consecutive(names: tuple[str, ...]) -> bool:
    return all(map(str.isdecimal, names)) and int(names[-1]) - int(names[0]) == len(names) - 1


def resample_series(
    samples: list[Sample], listing: Listing, encoding: Encoding | None, train_count: int
) -> list[Sample]:
    """Return `samples` with the nearest slices of each DICOM series at the run's or the median depth."""
    if mixed_ids := [s.id for s in samples if s.is_directory and not s.is_series and _is_dicom(s)]:
        listing.diagnostics.notes.append(
            f"Not one DICOM series, so the frames are in the order of their names: {format_list(mixed_ids)}."
        )
    if not (lengths := sorted(len(sample.files) for sample in samples[:train_count] if sample.is_series)):
        return samples
    depth = encoding.channels if encoding else min(statistics.median_high(lengths), MAX_FRAMES)
    listing.description.sources["channels"] = f"{depth} DICOM slices, in order of position"
    if {depth} != set(lengths):
        listing.diagnostics.notes.append(
            f"DICOM series of {lengths[0]} to {lengths[-1]} slices are resampled to {depth}."
        )

    def resample(sample: Sample) -> Sample:
        indices = ((2 * index + 1) * len(sample.files) // (2 * depth) for index in range(depth))
        return replace(sample, files=tuple(sample.files[index] for index in indices))

    return [resample(sample) if sample.is_series else sample for sample in samples]
