"""Files that hold one channel each: recognizing their names, and joining them by a --stack pattern."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tasks.discovery.frames import get_frame_names, list_frame_files
from tasks.discovery.sample import Listing, Sample, group_samples, select_probes
from tasks.runtime.errors import InputError
from tasks.runtime.text import compile_pattern, find_majority, format_list, get_first_capture

_CHANNEL_NAMES = (
    "dapi|hoechst|dna|[egyrc]+fp|fitc|tritc|txred|mcherry|cy[357]|actin|tubulin|mito|nuclei|nucleus|"
    "brightfield|bf|phase|dic|red|green|blue|yellow|nir"
)
# Values for --stack.
_STACK_PATTERNS = (
    r"(.+)_w\d",  # MetaXpress appends an identifier, and MetaMorph the name of the filter.
    r"(?i)(?P<channel>[-_ .]?(?<![a-z])ch(?:annel)?[-_ ]?\d+)",
    r"(?i)(?P<channel>[-_ ]w\d+)(?![a-z\d])",
    r"(?i)(?P<channel>[-_ ]c\d+)(?![a-z\d])",
    r"(?i)(?<=\d)(?P<channel>c\d+)(?=\.|_ORG|[ztxm]\d)",  # ZEN
    r"^(?P<channel>C\d+-)",  # ImageJ
    r"(?P<channel>A\d\dZ\d+C\d\d)\.",  # CellVoyager
    r"(?<=f\d\d)(?P<channel>d\d)\.",  # Cellomics
    r"(?i)(?P<channel>[-_ ](?:band[-_ ]?\d+|b\d+a?))(?![a-z\d])",
    rf"(?i)(?P<channel>[-_ ]?(?<![a-z])(?:{_CHANNEL_NAMES}))(?![a-z])",
    r"(?i)(?P<channel>[-_ ]\d{3}nm)",
)
_MAX_CHANNELS = 64
CHANNEL_DIRECTORY_PATTERN = re.compile(rf"(?i){_CHANNEL_NAMES}|(?:ch|channel|band)[-_ ]?\d+")


class _StackName(NamedTuple):
    """The parts of a file's id that a --stack pattern separates."""

    sample: str  # With the directory.
    channel: str  # The matched text that is not `sample`.
    prefix: str = ""  # The text before the match, which must be equal for the files of a sample.
    suffix: str = ""  # The text after the match.


def _split_name(pattern: re.Pattern[str], file_id: str) -> _StackName | None:
    """Return the parts of `file_id`, or None if `pattern` does not match its last component."""
    directory, slash, name = file_id.rpartition("/")
    if not (match := pattern.search(name)) or not (capture := get_first_capture(match)):
        return None
    if channel := match.groupdict().get("channel"):
        start, end = match.span("channel")
        return _StackName(directory + slash + Path(name[:start] + name[end:]).stem, channel)
    channel = match[0].replace(capture, "", 1)
    return _StackName(directory + slash + capture, channel, name[: match.start()], name[match.end() :])


def join_by_name(files: Sequence[Sample], stack: str, listing: Listing) -> list[Sample]:
    """Join the files of each directory in whose names the pattern `stack` captures the same text."""
    pattern = compile_pattern("--stack", stack)
    names = {file.id: name for file in files if (name := _split_name(pattern, file.id))}
    members = group_samples(files, lambda file: names[file.id].sample if file.id in names else "")
    if unmatched := format_list(file.display_path for file in members.pop("", [])):
        listing.problems.append(f"--stack '{stack}' does not match {unmatched}. Change it, or use --exclude.")
    stacks = []
    for key, frames in members.items():
        parts = [names[frame.id] for frame in frames]
        # Otherwise '_w\d' would join the first channels of all wells into one sample.
        if len({part.prefix for part in parts}) > 1:
            raise InputError(
                f"--stack '{stack}' would join {frames[0].id} and {frames[-1].id}. It must capture the part "
                r"that one sample's files share: '(.+)_w\d' joins A01_w1.tif and A01_w2.tif."
            )
        # An identifier after the channel's number must not affect the order.
        channels = [part.channel for part in parts if re.match(r"[\dA-Za-z]{4}", part.suffix)]
        stacks.append(replace(frames[0], id=key, files=list_frame_files(frames, channels)))
    if stack.endswith(r"\d+") and any(name.suffix[:1].isalpha() for name in names.values()):
        numbers = [tuple(names[frame.id].channel for frame in frames) for frames in members.values()]
        if not (find_majority(numbers) or find_majority([*map(get_frame_names, stacks)])):
            listing.problems.append(
                f"--stack '{stack}' matches other channel numbers in each sample, so their order is unknown. "
                rf"If an identifier follows the number, match only the number: '{stack[:-1]}'."
            )
    return stacks


def suggest_stack_pattern(samples: Sequence[Sample]) -> str | None:
    """Return a --stack pattern that joins most files into samples with equal channels, if there is one."""
    if any(len(sample.files) > 1 for sample in samples):
        return None
    for pattern in map(re.compile, _STACK_PATTERNS):
        if not find_majority([bool(_split_name(pattern, probe.id)) for probe in select_probes(samples)]):
            continue
        stacks = defaultdict(list)
        for parts in filter(None, (_split_name(pattern, sample.id) for sample in samples)):
            stacks[parts.sample].append(parts.channel)
        channels = find_majority([tuple(sorted(names)) for names in stacks.values()]) or ()
        # One stack in each directory is more likely a numbered series of images.
        has_several_stacks = len(stacks) > len({name.rpartition("/")[0] for name in stacks})
        if has_several_stacks and 1 < len(set(channels)) == len(channels) <= _MAX_CHANNELS:
            return pattern.pattern
    return None
