"""The splits of the data: recognizing their names and directories, and separating the test samples."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from tasks.discovery.sample import Listing, Sample
from tasks.runtime.errors import InputError
from tasks.runtime.text import format_list

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_GENERIC_WORDS = ("dataset", "set", "data", "images", "image", "imgs", "img", "split")
_SPLIT_WORD_PATTERN = re.compile(f"({'|'.join(SPLIT_NAMES)})(?:{'|'.join(_GENERIC_WORDS)})?")


class Location(NamedTuple):
    split: str | None
    parts: list[str]  # The other components of the directory; empty if it has no class.


def _parse_split_name(name: str) -> tuple[str | None, list[str]]:
    """Return the split that `name` contains and its other words: ("train", ["seg"]) for seg_train_2."""
    words = [word.lower() for word in _WORD_PATTERN.findall(name)]
    matches = {word: match[1] for word in words if (match := _SPLIT_WORD_PATTERN.fullmatch(word))}
    affixes = [word for word in words if word not in (*matches, *_GENERIC_WORDS) and word.isalpha()]
    return SPLIT_NAMES[matches.popitem()[1]] if len(matches) == 1 else None, affixes


def get_split_kind(path: str) -> str | None:
    """Return "train", "validation" or "test" for the last component of `path` that names a split."""
    return next(filter(None, (_parse_split_name(name)[0] for name in path.split("/")[::-1])), None)


def locate_directories(
    directories: Collection[str], test_split: str | None, labels: Collection[str | None] = ()
) -> dict[str, Location]:
    """Return the split and the remaining components of each of the relative `directories`.

    Splits are at the top, or inside each top directory. A name in `labels`, from --labels, is no split.
    """
    paths = {directory: directory.split("/") if directory else [] for directory in directories}
    for level in (0, 1):
        children = defaultdict(set)
        for parts in paths.values():
            if len(parts) > level:
                name, *rest = parts[level:]
                # Extracting an archive often repeats its name: seg_train/seg_train/forest.
                children[name].update(rest[1:2] if rest[:1] == [name] and rest[1:] else rest[:1])
        splits = _select_splits(children, test_split).difference(labels)
        parents = {tuple(parts[:level]) for parts in paths.values() if splits & {*parts[level : level + 1]}}
        if splits and parents == {tuple(parts[:level]) for parts in paths.values() if parts}:
            break
    else:
        return {directory: Location(None, parts) for directory, parts in paths.items()}
    classes = {name for split in splits if get_split_kind(split) == "train" for name in children[split]}
    locations = dict.fromkeys(paths, Location(None, []))
    for directory, parts in paths.items():
        if len(parts) > level and (split := parts[level]) in splits:
            rest = parts[level + 1 :]
            rest = rest[1:] if rest[:1] == [split] and split not in children[split] else rest
            # In val/images or test/unknown, the only subdirectory is not a class.
            is_unsorted = not level and len(children[split]) == 1 < len(classes - children[split])
            is_unsorted = is_unsorted and not classes & children[split]
            locations[directory] = Location(split, [] if is_unsorted else parts[:level] + rest)
    return locations


def _select_splits(children: dict[str, set[str]], test_split: str | None) -> set[str]:
    """Return the directories that are splits, given the subdirectories of each.

    "train" can also be a class, next to "bus". It is a split if another directory is named like a split, or
    if it has subdirectories, and each other directory has some of the same or none at all.
    """
    parsed = {name: _parse_split_name(name) for name in children}
    train_names = [name for name, (kind, _) in parsed.items() if kind == "train"]
    if not (anchor := min(train_names, key=len, default=test_split if test_split in children else None)):
        return set()
    # "test_tube" is a class, next to "freight_train".
    named = {name for name, (kind, affixes) in parsed.items() if kind and affixes == parsed[anchor][1]}
    is_named = len({parsed[name][0] for name in named}) > 1
    overlaps = {name: len(names & children[anchor]) for name, names in children.items() if names}
    # Next to a complete set of splits, one common subdirectory is a coincidence.
    alike = {name for name, count in overlaps.items() if count > (1 if is_named else 0)}
    has_twin = sum(count > 1 for count in overlaps.values()) > 1
    has_classes = len(children[anchor]) > min(1, len(children) - 1) and alike == overlaps.keys()
    if test_split in children or is_named or has_twin or (has_classes and not parsed[anchor][1]):
        return named | alike | children.keys() & {test_split}
    return set()


def separate_test_samples(samples: list[Sample], listing: Listing) -> tuple[list[Sample], list[Sample]]:
    """Return the training samples and the test samples. A split with an unknown name is an error."""
    option = listing.layout.test_split
    column, _, value = (option or "").rpartition("=")
    if column and any(column in (sample.cells or ()) for sample in samples):
        samples = [replace(sample, split=(sample.cells or {}).get(column)) for sample in samples]
        listing.description.sources["splits"] = f"the column {column}"
    kinds = {name: get_split_kind(name) for name in dict.fromkeys(s.split for s in samples) if name}
    test_names = [name for name in kinds if value in (name, *name.split("/"))]
    if listing.is_training and option not in (None, "none") and not test_names:
        raise InputError(
            f"--test-split '{option}' matches no split. The data has: {format_list(kinds, 10) or 'none'}."
        )
    if not test_names and not (option == "none" and listing.is_training):
        test_names = [name for name, kind in kinds.items() if kind == "test"]
        if len(kinds) > 1 and (unknown_names := [name for name, kind in kinds.items() if not kind]):
            raise InputError(
                f"{format_list(kinds, 10)} may be splits, but {format_list(unknown_names, 10)} is not train, "
                f"val or test. To test on it, pass --test-split '{unknown_names[0]}'. To train on all "
                "splits, pass --test-split 'none'. To omit it, pass --exclude or --where."
            )
    train_samples = [sample for sample in samples if sample.split not in test_names]
    if not train_samples:
        return samples, []
    if listing.is_training and len(kinds) > 1 and not column:
        listing.diagnostics.notes += [
            f"The split {name} is used for training too: cross-validation replaces a validation set."
            for name, kind in kinds.items()
            if kind != "train" and name not in test_names
        ]
    return train_samples, [sample for sample in samples if sample.split in test_names]
