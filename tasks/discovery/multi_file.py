"""Joining several files into one sample: by directory, by name, or by OME metadata."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tasks.discovery.sample import Diagnostics, Sample
from tasks.formats.registry import TIFF_SUFFIXES
from tasks.runtime.errors import InputError
from tasks.runtime.parallel import map_in_processes
from tasks.runtime.text import (
    compile_pattern,
    find_majority,
    format_list,
    get_first_capture,
    get_natural_sort_key,
    normalize_unicode,
)

_BAND_PATTERN = re.compile(r"(?:^|[\W_])(?:B|[Bb]and[ _-]?)\d{1,2}(?:_\d+m)?$")  # B02, B02_10m or band_2
_WORD_PATTERN = re.compile(r"\d+|[^\W\d_]+")
# A UUID has a fixed length, so it can be separated from the channel number before it.
_UUID_PATTERN = re.compile(r"(?i)[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|[\da-f]{32}(?![\da-f])")
_IDENTIFIER_PATTERN = re.compile(r"[\dA-Za-z]{4}")


class StackName(NamedTuple):
    """The parts of a file name that a --stack pattern separates."""

    sample: str
    channel: str  # The matched text that is not `sample`.
    prefix: str  # The text before the match, which must be equal for the files of a sample.
    suffix: str  # The text after the match.


def strip_identifier(name: str) -> str:
    """Return `name` without UUIDs."""
    return _UUID_PATTERN.sub("", name) if len(name) > 32 else name


def split_stack_name(pattern: re.Pattern[str], name: str) -> StackName | None:
    """Return the parts of the file name `name`, or None if `pattern` does not match."""
    if (match := pattern.search(name)) is None:
        return None
    if channel := match.groupdict().get("channel"):
        start, end = match.span("channel")
        return StackName(Path(name[:start] + name[end:]).stem, channel, "", "")
    if (capture := get_first_capture(match)) is None:
        return None
    return StackName(capture, match[0].replace(capture, "", 1), name[: match.start()], name[match.end() :])


def get_parent_id(sample: Sample) -> str:
    """Return the directory part of the sample's id, which is "" at the root."""
    return sample.id.rpartition("/")[0]


def group_by_directory(samples: Sequence[Sample]) -> dict[str, list[Sample]]:
    """Return the samples keyed by the id of their parent directory."""
    samples_by_directory = defaultdict(list)
    for sample in samples:
        samples_by_directory[get_parent_id(sample)].append(sample)
    return samples_by_directory


def join_directory(name: str, frames: Sequence[Sample]) -> Sample:
    """Return one sample with the id `name` and the files of all `frames`."""
    return Sample(name, _list_frame_files(frames), is_directory=True)


def _list_frame_files(frames: Sequence[Sample], names: Sequence[StackName] = ()) -> tuple[Path, ...]:
    """Return the files of `frames`, in an order that an identifier after the channel does not affect."""
    keys = [strip_identifier(frame.id) for frame in frames]
    if keys == [frame.id for frame in frames]:
        has_identifier = all(_IDENTIFIER_PATTERN.match(name.suffix) for name in names)
        keys = [name.channel for name in names] if has_identifier else []
    if len(set(keys)) == len(frames):
        frames = [frames[keys.index(key)] for key in sorted(keys, key=get_natural_sort_key)]
    return tuple(path for frame in frames for path in frame.files)


def join_by_name(samples: Sequence[Sample], stack: str, diagnostics: Diagnostics) -> list[Sample]:
    """Join the files of each directory in whose names the pattern `stack` captures the same text."""
    pattern = compile_pattern("--stack", stack)
    stacks: dict[str, list[Sample]] = defaultdict(list)
    names: dict[str, list[StackName]] = defaultdict(list)
    unmatched = []
    for sample in samples:
        directory, slash, name = sample.id.rpartition("/")
        if (parts := split_stack_name(pattern, name)) is None:
            unmatched.append(sample.display_path)
            continue
        key = directory + slash + parts.sample
        names[key].append(parts)
        # Otherwise '_w\d' would join the first channels of all wells into one sample.
        if names[key][0].prefix != parts.prefix:
            raise InputError(
                f"--stack '{stack}' would join {stacks[key][0].display_path} and {name}. "
                "It must capture the part "
                r"that one sample's files share: '(.+)_w\d' joins A01_w1.tif and A01_w2.tif."
            )
        stacks[key].append(sample)
    if unmatched:
        diagnostics.problems.append(
            f"--stack '{stack}' does not match {format_list(unmatched)}. "
            "Change the pattern, or omit these files with --exclude."
        )
    joined = [Sample(key, _list_frame_files(frames, names[key])) for key, frames in stacks.items()]
    if stack.endswith(r"\d+") and len(joined) > 2 and _has_varying_channels(joined, list(names.values())):
        diagnostics.problems.append(
            f"--stack '{stack}' matches other channel numbers in each sample, so their order is unknown. "
            rf"If an identifier follows the number, match only the number: '{stack[:-1]}'."
        )
    return joined


def _has_varying_channels(stacks: Sequence[Sample], names: Sequence[Sequence[StackName]]) -> bool:
    """Return whether the matched numbers extend into identifiers that are not UUIDs."""
    has_identifier = any(name.suffix[:1].isalpha() for parts in names for name in parts)
    return (
        has_identifier
        and not find_majority([tuple(name.channel for name in parts) for parts in names])
        and not find_majority([get_frame_names(stack.files) for stack in stacks])
    )


def complete_ome_sets(samples: Sequence[Sample], diagnostics: Diagnostics) -> list[Sample]:
    """Return `samples`, with each part of a multi-file OME-TIFF image expanded to all of its files."""
    tiff_paths = [
        sample.files[0]
        for sample in samples
        if len(sample.files) == 1 and sample.files[0].name.lower().endswith(TIFF_SUFFIXES)
    ]
    files_by_path = dict(zip(tiff_paths, map_in_processes(_try_list_ome_files, tiff_paths), strict=True))
    completed = []
    for sample in samples:
        ome_files = files_by_path.get(sample.files[0]) if files_by_path and len(sample.files) == 1 else None
        if isinstance(ome_files, str):
            diagnostics.problems.append(ome_files)
        elif ome_files and len(ome_files) > 1:
            directory, slash, _ = sample.id.rpartition("/")
            completed.append(
                replace(sample, id=directory + slash + normalize_unicode(ome_files[0].name), files=ome_files)
            )
        else:
            completed.append(sample)
    return completed


def _try_list_ome_files(path: Path) -> tuple[Path, ...] | str:
    from tasks.formats.ome import list_ome_files

    try:
        return list_ome_files(path)
    except InputError as error:
        return str(error)


def get_frame_names(files: Sequence[Path]) -> tuple[str, ...]:
    """Return the parts of the file names that differ: ("1", "2") for A01_w01.tif and A01_w02.tif."""
    stems = [strip_identifier(path.stem) for path in files]
    if len(set(stems)) < len(stems):  # Only the identifiers distinguish the files.
        stems = [path.stem for path in files]
    words = [
        [str(int(word)) if word.isdecimal() else word for word in _WORD_PATTERN.findall(stem.casefold())]
        for stem in stems
    ]
    constant_indices = {
        index for index, column in enumerate(zip(*words, strict=False)) if len(set(column)) == 1
    }
    return tuple(
        " ".join(word for index, word in enumerate(name) if index not in constant_indices) for name in words
    )


def is_numbered(sample: Sample) -> bool:
    """Return whether `sample` is a directory whose frame names are all numbers, but not band numbers."""
    return (
        sample.is_directory
        and all(map(str.isdecimal, get_frame_names(sample.files)))
        and not all(_BAND_PATTERN.search(path.stem) for path in sample.files)
    )


def find_frame_name_problems(samples: Sequence[Sample]) -> list[str]:
    """Return a problem for each stack that has the majority's frame count but other frame names."""
    stacks = [sample for sample in samples if len(sample.files) > 1]
    names = [get_frame_names(sample.files) for sample in stacks]
    majority_names = find_majority(names)
    return [
        f"{sample.display_path} has the frames {format_list(frame_names, 20)}; "
        f"most samples have {format_list(majority_names, 20)}. "
        "Rename its files or remove it."
        for sample, frame_names in zip(stacks, names, strict=True)
        if majority_names
        and frame_names != majority_names
        and len(frame_names) == len(majority_names)
        and not (_is_consecutive(frame_names) and _is_consecutive(majority_names) and sample.is_directory)
    ]


def _is_consecutive(names: tuple[str, ...]) -> bool:
    """Return whether `names` are consecutive numbers. A camera's counter can start at any value."""
    return all(map(str.isdecimal, names)) and int(names[-1]) - int(names[0]) == len(names) - 1
