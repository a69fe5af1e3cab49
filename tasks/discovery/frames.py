"""Samples of several files: joining their frames, and giving all samples one order and depth."""

import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tasks.discovery.sample import Listing, Sample
from tasks.formats.limits import MAX_FRAMES
from tasks.formats.registry import DICOM, TIFF_SUFFIXES, find_reader_by_name
from tasks.formats.series import sort_slices
from tasks.runtime.errors import InputError
from tasks.runtime.parallel import map_in_processes
from tasks.runtime.text import find_majority, format_list, get_natural_sort_key, normalize_unicode

_BAND_PATTERN = re.compile(r"(?:^|[\W_])(?:B|[Bb]and[ _-]?)\d{1,2}(?:_\d+m)?$")  # B02, B02_10m or band_2
WORD_PATTERN = re.compile(r"\d+|[^\W\d_]+")
# A UUID has a fixed length, so it can be separated from the channel number before it.
_UUID_PATTERN = re.compile(r"(?i)[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|[\da-f]{32}(?![\da-f])")


def strip_identifier(name: str) -> str:
    """Return `name` without UUIDs."""
    return _UUID_PATTERN.sub("", name) if len(name) > 32 else name


def join_directories(directories: Mapping[str, Sequence[Sample]], root: Path) -> list[Sample]:
    """Return one sample for each directory, with the files of its frames. `root` has the id ""."""
    files = list(map(list_frame_files, directories.values()))
    stacks = []
    for name, paths, slices in zip(directories, files, map_in_processes(sort_slices, files), strict=True):
        stack = replace(directories[name][0], id=name or normalize_unicode(root.resolve().name))
        stacks.append(replace(stack, files=slices or paths, is_directory=True, is_series=bool(slices)))
    return stacks


def list_frame_files(frames: Sequence[Sample], channels: Sequence[str] = ()) -> tuple[Path, ...]:
    """Return the files of `frames` in the order of their names without UUIDs, or else of their `channels`."""
    keys = [strip_identifier(frame.id) for frame in frames]
    keys = list(channels) if keys == [frame.id for frame in frames] else keys
    if len(set(keys)) == len(frames):
        frames_by_key = dict(zip(keys, frames, strict=True))
        frames = [frames_by_key[key] for key in sorted(keys, key=get_natural_sort_key)]
    return tuple(path for frame in frames for path in frame.files)


def complete_ome_sets(samples: Sequence[Sample], listing: Listing) -> list[Sample]:
    """Return `samples`, with each part of a multi-file OME-TIFF image expanded to all of its files."""
    paths = {s.id: s.files[0] for s in samples if len(s.files) == 1 and s.id.lower().endswith(TIFF_SUFFIXES)}
    results = dict(zip(paths, map_in_processes(_try_list_ome_files, [*paths.values()]), strict=True))
    completed = []
    for sample in samples:
        if isinstance(files := results.get(sample.id, ()), str):
            listing.problems.append(files)
        elif len(files) > 1:
            first_id = Path(sample.id).with_name(normalize_unicode(files[0].name)).as_posix()
            sample = replace(sample, id=first_id, files=files)
        completed.append(sample)
    return completed


def _try_list_ome_files(path: Path) -> tuple[Path, ...] | str:
    from tasks.formats.ome import list_ome_files

    try:
        return list_ome_files(path)
    except InputError as error:
        return str(error)


def get_frame_names(sample: Sample) -> tuple[str, ...]:
    """Return the parts of the column or file names that differ: ("1", "2") for A_w01.tif and A_w02.tif."""
    return _strip_common_words(sample.channels or [path.stem for path in sample.files])


def _strip_common_words(names: Sequence[str]) -> tuple[str, ...]:
    stems = list(map(strip_identifier, names))
    words = [
        [str(int(word)) if word.isdecimal() else word for word in WORD_PATTERN.findall(stem.casefold())]
        for stem in (stems if len(set(stems)) == len(stems) else names)
    ]
    constant = {index for index, column in enumerate(zip(*words, strict=False)) if len(set(column)) == 1}
    return tuple(" ".join(word for index, word in enumerate(name) if index not in constant) for name in words)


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


def match_channels(samples: list[Sample], listing: Listing) -> tuple[list[Sample], tuple[str, ...]]:
    """Return `samples` with their files in the order of the expected names, and those names.

    The names are those of --channels, or else of the run, or else of most samples.
    """
    names_by_id = {s.id: get_frame_names(s) for s in samples if len(s.files) > 1 and not s.is_series}
    option = listing.layout.channels
    encoding = listing.encoding or listing.stored_encoding
    required = _strip_common_words(option.split(",")) if option else encoding and encoding.channel_names
    expected = required or find_majority(list(names_by_id.values())) or ()
    if option and not (names_by_id and len(expected) > 1):
        listing.problems.append("--channels needs several names, and one file for each of them.")
    if len(set(expected)) < max(2, len(expected)):
        return samples, ()
    matched = []
    for sample in samples:
        names = names_by_id.get(sample.id, expected)
        is_comparable = option or len(names) == len(expected)  # Decoding reports another frame count.
        can_select = is_comparable or (required and sample.channels)
        # A camera's counter can start at any value.
        is_counter = not option and sample.is_directory and all(map(_is_consecutive, (names, expected)))
        if names != expected and can_select and set(expected) <= set(names):
            sample = replace(sample, files=tuple(sample.files[names.index(name)] for name in expected))
        elif names != expected and is_comparable and not is_counter:
            reference = "--channels has" if option else "the run has" if required else "most samples have"
            remedy = f"If they are the same, in this order, pass --channels '{','.join(names)}'."
            listing.problems.append(
                f"{sample.display_path} has the frames {format_list(names, 20)}; {reference} "
                f"{format_list(expected, 20)}. {remedy if required else 'Rename its files or remove it.'}"
            )
        matched.append(sample)
    return matched, expected if names_by_id else ()


def _is_consecutive(names: tuple[str, ...]) -> bool:
    return all(map(str.isdecimal, names)) and int(names[-1]) - int(names[0]) == len(names) - 1


def resample_series(samples: list[Sample], listing: Listing, train_count: int) -> list[Sample]:
    """Return `samples` with the nearest slices of each DICOM series at the run's or the median depth."""
    directories = [sample for sample in samples if sample.is_directory and _is_dicom(sample)]
    if ids := [sample.id for sample in directories if not sample.is_series and sample.files[1:]]:
        listing.notes.append(f"Not one DICOM series, so in the order of the file names: {format_list(ids)}.")
    if not (lengths := sorted(len(sample.files) for sample in samples[:train_count] if sample.is_series)):
        return samples
    encoding = listing.encoding or listing.stored_encoding
    depth = encoding.channels if encoding else min(statistics.median_high(lengths), MAX_FRAMES)
    listing.description.sources["channels"] = f"{depth} DICOM slices, in order of position"
    series = {sample.id: sample.files for sample in directories if sample.is_series or not sample.files[1:]}
    if {depth} != (counts := set(map(len, series.values()))):
        listing.notes.append(f"Series of {min(counts)} to {max(counts)} slices are resampled to {depth}.")
    for name, files in series.items():
        series[name] = tuple(files[(2 * index + 1) * len(files) // (2 * depth)] for index in range(depth))
    return [replace(sample, files=series.get(sample.id, sample.files)) for sample in samples]
