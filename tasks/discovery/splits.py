"""Recognizing the top-level directories that are not classes: splits, and nested copies of the data."""

import filecmp
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from tasks.discovery.sample import SPLIT_NAMES, Diagnostics, Sample
from tasks.runtime.errors import InputError
from tasks.runtime.text import format_list

_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_GENERIC_WORDS = ("dataset", "set", "data", "images", "image", "imgs", "img", "split")
_SPLIT_WORD_PATTERN = re.compile(f"({'|'.join(SPLIT_NAMES)})(?:{'|'.join(_GENERIC_WORDS)})?")


def parse_split_name(name: str) -> tuple[str, str] | None:
    """Return the split that `name` contains and its other words: ("train", "seg") for seg_train.

    Numbers and generic words, such as "set", are omitted.
    """
    words = [word.lower() for word in _WORD_PATTERN.findall(name)]
    matches = [match for word in words if (match := _SPLIT_WORD_PATTERN.fullmatch(word))]
    if len(matches) != 1:
        return None
    affixes = [word for word in words if word not in (matches[0][0], *_GENERIC_WORDS) and word.isalpha()]
    return SPLIT_NAMES[matches[0][1]], " ".join(affixes)


def find_split_directories(directories: Collection[str], *, labelled: bool) -> dict[str, str]:
    """Return the split of each directory that contains class directories, or {} if there are no splits.

    directories: the relative path of every directory that contains an image.
    """
    children: dict[str, set[str]] = defaultdict(set)  # "" stands for the images of the directory itself.
    for directory in filter(None, directories):
        name, _, remainder = directory.partition("/")
        children[name].add(remainder.partition("/")[0])

    def are_splits(splits: dict[str, str]) -> bool:
        # "train" can also be a class name, next to "bus" and "car".
        return "train" in splits.values() and (len(splits) > 1 or len(children) == 1)

    splits = {name: SPLIT_NAMES[name.lower()] for name in children if name.lower() in SPLIT_NAMES}
    if not are_splits(splits):
        parsed = {name: result for name in children if (result := parse_split_name(name))}
        splits = {name: split for name, (split, _) in parsed.items()}
        # "test_tube" is a class, next to "freight_train".
        affixes = {affix for _, affix in parsed.values()}
        if not are_splits(splits) or (len(splits) > 1 and len(set(splits.values())) == 1):
            return {}
        if len(splits) == 1 and (affixes != {""} or any("" in names for names in children.values())):
            return {}
        if len(affixes) > 1:
            if labelled and len(set.intersection(*(children[name] for name in splits)) - {""}) > 1:
                raise InputError(
                    f"The directories {format_list(splits, 6)} may be splits or classes. Name splits train, "
                    "val and test, and omit others with --exclude. If they are classes, rename them."
                )
            return {}
    # Extracting an archive often repeats its name: seg_train/seg_train/forest.
    return {
        f"{name}/{name}" if children[name] == {name} and f"{name}/{name}" not in directories else name: split
        for name, split in splits.items()
    }


def skip_nested_copies(
    samples: list[Sample],
    directories: Collection[str],
    prefix: str,
    diagnostics: Diagnostics,
    *,
    labelled: bool,
) -> list[Sample]:
    """Return `samples` without each directory that repeats the class directories next to it.

    prefix: the path of the parent of the class directories, which is empty or ends with a slash.
    """
    paths = [name.removeprefix(prefix).split("/") for name in directories if name and name.startswith(prefix)]
    top_level_names = {path[0] for path in paths}
    nested_names: dict[str, set[str]] = defaultdict(set)
    for name, *descendants in paths:
        nested_names[name] |= top_level_names.intersection(descendants) - {name}
    classes = {name for name, names in nested_names.items() if not names}
    for name, names in nested_names.items():
        if len(names & classes) < 2:
            continue
        nested = [sample for sample in samples if sample.id.startswith(f"{prefix}{name}/")]
        others = [sample for sample in samples if not sample.id.startswith(f"{prefix}{name}/")]
        if _are_copies(nested, others, prefix):
            diagnostics.skipped |= {
                str(sample.display_path): f"{prefix}{name}/ is a copy of the data set" for sample in nested
            }
            samples = others
        elif labelled and not all(map(str.isdecimal, names)):  # Samples and classes may both be numbered.
            raise InputError(
                f"{prefix}{name}/ contains the class directories {format_list(sorted(names))} again, so it "
                "may be a copy of the data set, but its files differ. Omit it with "
                f"--exclude '/{prefix}{name}', or pass that directory as the data."
            )
    return samples


def _are_copies(nested: Sequence[Sample], others: Sequence[Sample], prefix: str) -> bool:
    """Return whether each of `nested` has the content of another sample, whose path ends its own."""
    originals = {sample.id.removeprefix(prefix): sample.files[0] for sample in others}

    def is_copy(sample: Sample) -> bool:
        parts = sample.id.split("/")
        candidates = (originals.get("/".join(parts[start:])) for start in range(1, len(parts) - 1))
        return any(path and filecmp.cmp(path, sample.files[0], shallow=False) for path in candidates)

    return all(map(is_copy, nested))
