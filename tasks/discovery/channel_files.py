"""Recognizing file names that denote one channel each."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tasks.discovery.multi_file import get_parent_id, split_stack_name
from tasks.discovery.sample import Sample
from tasks.runtime.text import find_majority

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
_PROBE_COUNT = 9


def are_channel_directories(directories: Mapping[str, Sequence[Sample]]) -> bool:
    """Return whether all `directories` are named like channels, and siblings have the same file names."""
    pattern = re.compile(rf"(?i){_CHANNEL_NAMES}|(?:ch|channel|band)[-_ ]?\d+")
    siblings = defaultdict(list)
    for directory, files in directories.items():
        parent, _, name = directory.rpartition("/")
        if not pattern.fullmatch(name):
            return False
        siblings[parent].append(frozenset(file.id.rpartition("/")[2] for file in files))
    return all(len(names) > 1 and len(set(names)) == 1 for names in siblings.values())


def suggest_stack_pattern(samples: Sequence[Sample]) -> str | None:
    """Return a --stack pattern that joins most files into samples with equal channels, if there is one."""
    if any(len(sample.files) > 1 for sample in samples):
        return None
    probes = [sample.id.rpartition("/")[2] for sample in samples[:: max(1, len(samples) // _PROBE_COUNT)]]
    for pattern in map(re.compile, _STACK_PATTERNS):
        if not find_majority([bool(pattern.search(name)) for name in probes]):
            continue
        stacks = defaultdict(list)
        for sample in samples:
            if parts := split_stack_name(pattern, sample.id.rpartition("/")[2]):
                stacks[get_parent_id(sample), parts.sample].append(parts.channel)
        channels = find_majority([tuple(sorted(names)) for names in stacks.values()]) or ()
        # One stack in each directory is more likely a numbered series of images.
        has_several_stacks = len(stacks) > len({directory for directory, _ in stacks})
        if has_several_stacks and 1 < len(set(channels)) == len(channels) <= _MAX_CHANNELS:
            return pattern.pattern
    return None
