"""The splits of the data: recognizing their names and directories, and separating the test samples."""

import re
from collections import defaultdict
from functools import lru_cache

from tasks.discovery.layout import Layout
from tasks.discovery.sample import Listing, Sample
from tasks.discovery.sources import capture_values
from tasks.runtime.errors import InputError
from tasks.runtime.text import format_list

EMPTY_SPLIT = "(empty)"
_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_GENERIC_WORDS = ("dataset", "set", "data", "images", "image", "imgs", "img", "split")
_SPLIT_PATTERN = re.compile(f"(?:(train|test)(?:ing)?|val(?:id|idation)?)(?:{'|'.join(_GENERIC_WORDS)})?")


@lru_cache
def parse_split_name(name: str) -> tuple[str | None, list[str]]:
    """Return the split that `name` contains and its other words: ("train", ["seg"]) for seg_train_2."""
    words = [word.lower() for word in _WORD_PATTERN.findall(name)]
    kinds = {word: match[1] or "validation" for word in words if (match := _SPLIT_PATTERN.fullmatch(word))}
    affixes = [word for word in words if word not in (*kinds, *_GENERIC_WORDS)]
    return kinds.popitem()[1] if len(kinds) == 1 else None, affixes


def get_split_kind(path: str) -> str | None:
    """Return "train", "validation" or "test" for the last component of `path` that names a split."""
    return next(filter(None, (parse_split_name(name)[0] for name in path.split("/")[::-1])), None)


def locate_files(files: list[Sample], layout: Layout) -> list[Sample]:
    """Return `files` with their split directories, and their other directories as levels.

    Splits are at the top, or inside each top directory. A name that --labels captures is no split.
    """
    paths = {name: tuple(name.split("/")) if name else () for name in {file.parent_id for file in files}}
    labels = capture_values(files, "--labels", layout.labels)[0] if layout.labels else ()
    for level in (0, 1):
        children = defaultdict(set)
        for name, *rest in (parts[level:] for parts in paths.values() if parts[level:]):
            # Extracting an archive often repeats its name: seg_train/seg_train/forest.
            children[name].update(rest[1:2] if rest[:1] == [name] and rest[1:] else rest[:1])
        splits = _select_splits(children, layout.test_split).difference(labels)
        parents = {parts[:level] for parts in paths.values() if splits & {*parts[level : level + 1]}}
        if splits and parents == {parts[:level] for parts in paths.values() if parts}:
            break
    else:
        return [Sample(file.id, file.files, levels=paths[file.parent_id]) for file in files]
    classes = {name for split in splits if get_split_kind(split) == "train" for name in children[split]}

    def locate_file(file: Sample) -> Sample:
        parts = paths[file.parent_id]
        if len(parts) <= level or (split := parts[level]) not in splits:
            return file
        rest = parts[level + 1 :]
        rest = rest[1:] if rest[:1] == (split,) and split not in children[split] else rest
        # val/images, test/unknown and val/OTHER_NAMES hold no classes of the training data.
        is_unsorted = not level and (len(children[split]) == 1 or get_split_kind(split) == "validation")
        is_unsorted = is_unsorted and len(classes) > 1 and classes.isdisjoint(children[split])
        return Sample(file.id, file.files, split=split, levels=() if is_unsorted else parts[:level] + rest)

    return list(map(locate_file, files))


def _select_splits(children: dict[str, set[str]], test_split: str | None) -> set[str]:
    """Return the directories that are splits, given the subdirectories of each.

    "train" can also be a class, next to "bus". It is a split if another directory is named like a split, or
    if it has subdirectories, and each other directory has some of the same or none at all.
    """
    parsed = {name: parse_split_name(name) for name in sorted(children)}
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
    option = listing.layout.test_split or ""
    column = listing.description.split_column
    kinds = {name: get_split_kind(name) for name in dict.fromkeys(s.split for s in samples) if name}
    test_names = [name for name in kinds if option.rpartition("=")[2] in (name, *name.split("/"))]
    if listing.is_training and option not in ("", "none") and not test_names:
        raise InputError(f"--test-split '{option}' matches none of the splits: {format_list(kinds, 10)}.")
    if not test_names and not (option == "none" and listing.is_training):
        test_names = [name for name, kind in kinds.items() if kind == "test"]
        if len(kinds) > 1 and (name := next((name for name in kinds if not kinds[name]), None)):
            omission = f"--where '{column}!={name}'" if column else f"--exclude '/{name}*'"
            raise InputError(
                f"{format_list(kinds, 10)} may be splits, but {name} is not train, val or test. To test on "
                f"it and train on all others, pass --test-split '{name}'. To train on it, pass --test-split "
                f"'{min(test_names, default='none')}'. To omit it, pass {omission.replace(EMPTY_SPLIT, '')}."
            )
    if not (train_samples := [sample for sample in samples if sample.split not in test_names]):
        return samples, []
    if len(kinds) > 1:
        trained = format_list((name for name in kinds if name not in test_names), 6)
        splits = f"trained on {trained}; tested on {format_list(test_names) or 'none'}"
        listing.description.sources["splits"] = f"the {f'column {column}' if column else 'paths'}: {splits}"
    return train_samples, [sample for sample in samples if sample.split in test_names]
