"""Joining several files into one sample: by directory, by name, or by OME metadata."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tasks.discovery.frames import get_frame_names, strip_identifier
from tasks.discovery.sample import Diagnostics, Sample
from tasks.formats.registry import TIFF_SUFFIXES
from tasks.formats.series import sort_slices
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

_IDENTIFIER_PATTERN = re.compile(r"[\dA-Za-z]{4}")


class StackName(NamedTuple):
    """The parts of a file name that a --stack pattern separates."""

    sample: str
    channel: str  # The matched text that is not `sample`.
    prefix: str  # The text before the match, which must be equal for the files of a sample.
    suffix: str  # The text after the match.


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


def join_directories(directories: Mapping[str, Sequence[Sample]], root: Path) -> list[Sample]:
    """Return one sample for each directory, with the files of its frames. `root` has the id ""."""
    files = list(map(_list_frame_files, directories.values()))
    stacks = []
    for (name, frames), paths, slices in zip(
        directories.items(), files, map_in_processes(sort_slices, files), strict=True
    ):
        name = name or normalize_unicode(root.resolve().name)
        stacks.append(
            replace(frames[0], id=name, files=slices or paths, is_directory=True, is_series=bool(slices))
        )
    return stacks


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
    joined = [
        replace(frames[0], id=key, files=_list_frame_files(frames, names[key]))
        for key, frames in stacks.items()
    ]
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
        and not find_majority([get_frame_names(stack) for stack in stacks])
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
