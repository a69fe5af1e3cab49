"""Checks for properties of a dataset that make its scores unreliable."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from tasks.discovery.channel_files import suggest_stack_pattern
from tasks.discovery.sample import Sample
from tasks.runtime.text import format_count, format_list, get_first_capture, get_natural_sort_key

# A class with fewer samples or groups cannot occur in each of the default number of folds.
_MIN_CLASS_SIZE = 5

# Parts of an id that often name a patient, a slide or a well.
GROUP_PATTERNS = (r"/([^/]+)/[^/]+$", r"([^/_]+)_[^/]*$", r"([^/-]+)-[^/]*$", r"([A-Za-z]+\d+)[^/]*$")
_CHANNEL_FILE_PATTERN = r"(.+)[_-](?:w|c|ch)\d+\."


def find_duplicates(digests: Sequence[str]) -> list[list[int]]:
    """Return the indices of each set of identical images."""
    indices_by_digest = defaultdict(list)
    for index, digest in enumerate(digests):
        indices_by_digest[digest].append(index)
    return [duplicates for duplicates in indices_by_digest.values() if len(duplicates) > 1]


def list_duplicate_notes(samples: Sequence[Sample], digests: Sequence[str]) -> list[str]:
    """Return notes on identical images, and on those among them that have conflicting labels."""
    duplicate_sets = [[samples[index] for index in duplicates] for duplicates in find_duplicates(digests)]
    notes = []
    if duplicate_sets:
        names = format_list(
            " = ".join(sample.id for sample in duplicates[:3]) for duplicates in duplicate_sets
        )
        notes.append(f"Identical images share a fold ({format_count(len(duplicate_sets), 'set')}): {names}.")
    if conflicting_sets := [
        duplicates for duplicates in duplicate_sets if len({sample.label for sample in duplicates}) > 1
    ]:
        names = format_list(
            " = ".join(
                f"{sample.id} ({label})"
                for label, sample in {sample.label: sample for sample in duplicates}.items()
            )
            for duplicates in conflicting_sets
        )
        notes.append(
            f"Identical images have conflicting labels ({format_count(len(conflicting_sets), 'set')}): "
            f"{names}."
        )
    return notes


def list_rare_class_notes(samples: Sequence[Sample], digests: Sequence[str]) -> list[str]:
    """Return notes on the classes that have too few groups or distinct samples."""
    unit = "group" if samples[0].group else "distinct sample"
    labelled_units = {
        (sample.label, sample.group or digest) for sample, digest in zip(samples, digests, strict=True)
    }
    counts = Counter(label for label, _ in labelled_units if label)
    class_names = sorted(counts, key=get_natural_sort_key)
    notes = []
    if singleton_classes := [name for name in class_names if counts[name] == 1]:
        notes.append(
            f"Classes with a single {unit}: {format_list(singleton_classes, 10)}. "
            "The model that scores such a class is not trained on it, so expect an F1 of 0 for it, which "
            "lowers the macro average."
        )
    if rare_classes := [
        f"{name} ({counts[name]})" for name in class_names if 1 < counts[name] < _MIN_CLASS_SIZE
    ]:
        notes.append(
            f"Classes with few {unit}s: {format_list(rare_classes, 10)}. Some folds may contain none, "
            "and a single error changes the macro average substantially."
        )
    return notes


def list_name_hints(samples: Sequence[Sample]) -> list[str]:
    """Return hints on the options that the file names suggest."""
    hints = []
    stack_pattern = suggest_stack_pattern(samples)
    if not stack_pattern and all(len(sample.files) == 1 for sample in samples):
        stack_sizes = _count_captures(_CHANNEL_FILE_PATTERN, samples)
        stack_pattern = _CHANNEL_FILE_PATTERN if stack_sizes and min(stack_sizes.values()) > 1 else None
    if stack_pattern:
        hints.append(f"The names suggest one file per channel. To join them, pass --stack '{stack_pattern}'.")
    if samples[0].group is None:
        class_count = len({sample.label for sample in samples})
        for pattern in GROUP_PATTERNS:
            group_sizes = _count_captures(pattern, samples)
            # A file name with few values is more often a setting, such as an exposure, than a specimen.
            min_count = class_count if pattern == GROUP_PATTERNS[0] else 2 * class_count
            if group_sizes and min_count < len(group_sizes) <= len(samples) / 2:
                hints.append(
                    f"The names suggest {len(group_sizes):,} groups "
                    f"({format_list(sorted(group_sizes, key=get_natural_sort_key))}). "
                    f"To declare them, pass --groups '{pattern}'."
                )
    # Several patterns often produce the same groups, so keep only the first hint for each group count.
    return list({hint.partition("(")[0]: hint for hint in reversed(hints)}.values())[::-1]


def _count_captures(pattern: str, samples: Iterable[Sample]) -> Counter[str] | None:
    """Return the number of samples per captured text, or None if `pattern` does not match every id."""
    names = capture_names(pattern, (sample.id for sample in samples))
    return None if names is None else Counter(names)


def capture_names(pattern: str, ids: Iterable[str]) -> list[str] | None:
    """Return the text that `pattern` captures in each id, or None if it does not match every id."""
    search = re.compile(pattern).search
    names = []
    for sample_id in ids:
        if (name := get_first_capture(search(sample_id))) is None:
            return None
        names.append(name)
    return names


def find_fold_column_problems(samples: Sequence[Sample], digests: Sequence[str]) -> list[str]:
    """Return the problems of a sheet's fold column, which is used unchanged and must not leak."""
    if samples[0].fold is None:
        return []
    if len({sample.fold for sample in samples}) == 1:
        return [
            f"The sheet puts every sample in fold {samples[0].fold}. "
            "Use at least 2 folds, or remove the column."
        ]
    problems = {}
    first_sample_by_key: dict[tuple[str, str], Sample] = {}
    for sample, digest in zip(samples, digests, strict=True):
        for grouping_key in [("identical", digest)] + (
            [("in the same group", sample.group)] if sample.group else []
        ):
            if (first_sample := first_sample_by_key.setdefault(grouping_key, sample)).fold != sample.fold:
                problems[grouping_key] = (
                    f"{first_sample.id} and {sample.id} are {grouping_key[0]}, but the sheet puts them "
                    f"in folds {first_sample.fold} and {sample.fold}. "
                    "Assign them to one fold, or remove the column."
                )
    return list(problems.values())
