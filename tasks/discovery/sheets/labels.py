"""Labels that are not one class name per sample: one-hot columns, lists, measurements and typing errors."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from tasks.discovery.sample import Listing, Sample
from tasks.runtime.errors import InputError
from tasks.runtime.text import format_list

_TRUE_CELLS = frozenset({"1", "1.0", "1,0", "true"})
_FALSE_CELLS = frozenset({"0", "0.0", "0,0", "false", ""})
_NUMBER_PATTERN = re.compile(r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?")
_FRACTION_PATTERN = re.compile(r"[.,]\d*[1-9]|[eE]-")
_INVISIBLE_PATTERN = re.compile(r"\x1b\[[\d;]*m|[\x00\u200b\ufeff]")  # Terminal colours, NUL and zero width.
_MAX_FRACTIONAL_CLASSES = 20


def is_indicator_column(cells: Sequence[str]) -> bool:
    """Return whether all `cells` are 0 or 1."""
    return any(cells) and {cell.lower() for cell in cells} <= _TRUE_CELLS | _FALSE_CELLS


def read_label(row: Mapping[str, str], columns: Sequence[str], *, is_strict: bool) -> str | None:
    """Return the cell of a single label column, or the name of the one of `columns` that is 1."""
    if len(columns) == 1:
        return row[columns[0]] or None
    names = [name for name in columns if row[name].lower() in _TRUE_CELLS]
    if len(names) > 1 and is_strict:
        remedy = "Name one column with --label-column, or those of exclusive classes: --label-column a,b"
        raise InputError(f"the sample has several labels: {format_list(names)}. {remedy}")
    return names[0] if len(names) == 1 else None


def _normalize_spelling(value: str) -> str:
    text = _INVISIBLE_PATTERN.sub("", unicodedata.normalize("NFKC", value))
    text = re.sub(r"^(\d+)[.,]0$", r"\1", " ".join(text.split()))
    return text.casefold() if len(text) > 2 else text  # Case can be significant in alleles, such as Aa.


def get_comparison_key(value: str) -> str | float:
    """Return a key that is equal for spellings of one value, such as 1.5 and 1,50, but not 7 and 007."""
    text = _normalize_spelling(value)
    is_number = _NUMBER_PATTERN.fullmatch(text) and not re.match(r"0\d|\d{16}", text)
    return float(text.replace(",", ".")) if is_number else text


def check_labels(path: Path, samples: Sequence[Sample], listing: Listing) -> None:
    """Report typing errors, which would split a class or a patient, and labels that are not classes."""
    for role in ("label", "group", "fold"):
        spellings = defaultdict(list)
        for value in sorted({getattr(sample, role) for sample in samples} - {None}):
            spellings[_normalize_spelling(value)].append(repr(value))
        listing.problems += [
            f"{path} has {role}s that differ only in case, whitespace or number format: "
            f"{format_list(variants)}. Use one spelling, or rename one value."
            for variants in spellings.values()
            if len(variants) > 1
        ]
    column = listing.description.label_column
    if not listing.is_training or listing.layout.labels or column not in samples[0].cells:
        return
    override = f"If each cell is the name of one class, pass --labels '{column}'."
    labels = list(dict.fromkeys(sample.label or "" for sample in samples))
    limit = max(10, len(samples) / 2)
    if any(map(_FRACTION_PATTERN.search, labels)):
        limit = min(_MAX_FRACTIONAL_CLASSES, max(4, len(samples) / 2))
    if len(labels) > limit and all(map(_NUMBER_PATTERN.fullmatch, labels)):
        raise InputError(
            f"{path} has continuous values as labels: {len(labels):,} distinct numbers in {len(samples):,} "
            f"samples ({format_list(labels)}). Regression is not supported. "
            f"Bin the values into classes, or name another column with --label-column. {override}"
        )
    if examples := _find_label_lists(labels):
        raise InputError(
            f"{path} has samples with several labels: {format_list(map(repr, examples))}. "
            f"Multi-label classification is not supported. Keep one label per sample. {override}"
        )


def _find_label_lists(labels: Sequence[str]) -> list[str]:
    """Return the labels that are in brackets, consist of labels, or have parts that each start a list.

    "tench, Tinca tinca" and "Plantae;Rosa" are single names: in a hierarchy, a name has one level.
    """
    parts = {label: re.split(r"\s*[;|,]\s*", label) for label in labels}
    first_names = {names[0] for names in parts.values()}
    return [
        label
        for label, names in parts.items()
        if re.fullmatch(r"(?:\{.*)?\[.+,.+\]\}?", label)
        or any(len(items) > 1 and items <= first_names for items in (set(names), set(label.split())))
    ]
