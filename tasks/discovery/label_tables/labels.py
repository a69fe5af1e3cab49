"""Labels that are not one class name per sample: one-hot columns, several labels, and continuous values."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from tasks.discovery.sample import Sample
from tasks.runtime.errors import InputError
from tasks.runtime.text import format_list

_TRUE_CELLS = frozenset({"1", "1.0", "1,0", "true"})
_FALSE_CELLS = frozenset({"0", "0.0", "0,0", "false", ""})
_NUMBER_PATTERN = re.compile(r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?")
_FRACTION_PATTERN = re.compile(r"[.,]\d*[1-9]|[eE]-")
_MAX_FRACTIONAL_CLASSES = 20
_MULTI_LABEL_REMEDY = "Multi-label classification is not supported."


def is_indicator_column(cells: Sequence[str]) -> bool:
    """Return whether all `cells` are 0 or 1."""
    return any(cells) and {cell.lower() for cell in cells} <= _TRUE_CELLS | _FALSE_CELLS


def read_label(row: Mapping[str, str], columns: Sequence[str], *, is_strict: bool) -> str | None:
    """Return the cell of a single label column, or the name of the one of `columns` that is 1."""
    if len(columns) == 1:
        return row[columns[0]] or None
    names = [name for name in columns if row[name].lower() in _TRUE_CELLS]
    if len(names) > 1 and is_strict:
        raise InputError(
            f"the sample has several labels: {format_list(names)}. {_MULTI_LABEL_REMEDY} "
            "Name one column with --label-column, or those of exclusive classes: --label-column a,b"
        )
    return names[0] if len(names) == 1 else None


def _normalize_spelling(value: str) -> str:
    text = re.sub(r"^(\d+)[.,]0$", r"\1", " ".join(unicodedata.normalize("NFKC", value).split()))
    return text.casefold() if len(text) > 2 else text  # Case can be significant in alleles, such as Aa.


def get_comparison_key(value: str) -> str | float:
    """Return a key that is equal for spellings of one value, such as 1.5 and 1,50, but not 7 and 007."""
    text = _normalize_spelling(value)
    is_number = _NUMBER_PATTERN.fullmatch(text) and not re.match(r"0\d|\d{16}", text)
    return float(text.replace(",", ".")) if is_number else text


def find_spelling_conflicts(path: Path, samples: Sequence[Sample]) -> list[str]:
    """Return a problem for each set of values that differ only in case, whitespace or a ".0" suffix.

    Such a typing error would otherwise split a class, or let one patient span folds.
    """
    spellings = defaultdict(list)
    for role in ("label", "group", "fold"):
        for value in sorted({getattr(sample, role) for sample in samples} - {None}):
            spellings[role, _normalize_spelling(value)].append(repr(value))
    return [
        f"{path} has {role}s that differ only in case, whitespace or number format: "
        f"{format_list(variants)}. Use one spelling, or rename one value."
        for (role, _), variants in spellings.items()
        if len(variants) > 1
    ]


def check_class_labels(path: Path, samples: Sequence[Sample], column: str) -> None:
    """Raise InputError if the labels in `column` look like continuous values or lists of labels."""
    labels = [sample.label for sample in samples if sample.label]
    if not labels or column not in (samples[0].cells or ()):  # One-hot columns name their classes.
        return
    override = f"If each cell is the name of one class, pass --labels '{column}'."
    distinct_labels = list(dict.fromkeys(labels))
    count = len(distinct_labels)
    if all(map(_NUMBER_PATTERN.fullmatch, distinct_labels)):
        has_fractions = any(map(_FRACTION_PATTERN.search, distinct_labels))
        is_mostly_unique = 2 * count > len(labels) and count > (4 if has_fractions else 10)
        if is_mostly_unique or (has_fractions and count > _MAX_FRACTIONAL_CLASSES):
            raise InputError(
                f"{path} has continuous values as labels: {count:,} distinct numbers in {len(labels):,} "
                f"samples ({format_list(distinct_labels)}). Regression is not supported. "
                f"Bin the values into classes, or name another column with --label-column. {override}"
            )
    if examples := _find_label_lists(distinct_labels):
        raise InputError(
            f"{path} has samples with several labels: {format_list(map(repr, examples))}. "
            f"{_MULTI_LABEL_REMEDY} Keep one label per sample. {override}"
        )


def _find_label_lists(labels: Sequence[str]) -> list[str]:
    """Return the labels that list other labels. "tench, Tinca tinca" and "Plantae;Rosa" are single names."""
    if lists := [label for label in labels if re.fullmatch(r"(?:\{.*)?\[.+,.+\]\}?", label)]:
        return lists
    for separator in (r"\s*[;|,]\s*", r"\s+"):
        parts = {label: re.split(separator, label) for label in labels}
        combinations = Counter(frozenset(names) for names in parts.values())
        spellings = Counter(tuple(names) for names in parts.values())
        # In a hierarchy, a name is always at the same level.
        levels = {(name, level) for names in parts.values() for level, name in enumerate(names)}
        level_counts = Counter(name for name, _ in levels)
        if lists := [
            label
            for label, names in parts.items()
            if len(set(names)) > 1
            and (
                all(name in parts for name in names)
                or combinations[frozenset(names)] > spellings[tuple(names)]
                or (re.search("[;|]", label) and all(level_counts[name] > 1 for name in names))
            )
        ]:
            return lists
    return []
