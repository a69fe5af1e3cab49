"""Columns of a sheet as features: numbers are standardized, and categories are one-hot encoded."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from tasks.runtime.errors import InputError
from tasks.runtime.text import format_list, normalize_unicode

if TYPE_CHECKING:  # Selection does not wait for the image libraries.
    from tasks.discovery.sample import Sample

type Columns = Mapping[str, Sequence[str]]  # Header → each sample's cell. "" is an empty cell.

_EMPTY_CELLS = {"", "na", "n/a", "#n/a", "nan", "null", "?"}  # "-" is the opposite of "+".
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")  # Its comma could be either kind of mark.
_MAX_LEVEL_COUNT = 64
_MAX_STANDARD_SCORE = 5


class Covariate(BaseModel, frozen=True, extra="forbid"):
    """The encoding of one column. It is numeric if it has no `levels`."""

    name: str
    digest: str  # Of the training cells, so that an edited cell renames the candidate.
    levels: tuple[str, ...] = ()
    mean: float = 0
    scale: float = 1

    @property
    def width(self) -> int:
        return len(self.levels) or 1


def gather_columns(samples: Sequence[Sample]) -> Columns:
    """Return every column of the samples' sheet. Data without a sheet has none."""
    headers = dict.fromkeys(header for sample in samples for header in sample.cells or ())
    return {header: [(sample.cells or {}).get(header, "") for sample in samples] for header in headers}


def normalize_cell(cell: str) -> str:
    """Return the cell in one spelling, which is "" for a missing value."""
    text = normalize_unicode(cell).strip().casefold()
    return "" if text in _EMPTY_CELLS else text


def parse_number(cell: str) -> float | None:
    """Return the finite number in `cell`, if any. A comma is a decimal mark."""
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def select_columns(names: Iterable[str], columns: Columns) -> list[list[str]]:
    """Return the normalized cells of each named column. Headers match in any letter case."""
    cells_by_name = {header.casefold(): cells for header, cells in columns.items()} | dict(columns)
    keys = {name: name if name in columns else name.casefold() for name in names}
    if missing := [name for name, key in keys.items() if key not in cells_by_name]:
        found = (
            f"It has the columns {format_list(columns, 30)}." if columns else "Give a sheet that has them."
        )
        raise InputError(f"The data lacks the covariates {format_list(missing, 30)}. {found}")
    return [list(map(normalize_cell, cells_by_name[key])) for key in keys.values()]


def fit_covariates(
    names: Sequence[str], columns: Columns, groups: Sequence[str] | None = None
) -> tuple[Covariate, ...]:
    """Return the encoding of the named training columns. It depends on no label."""
    return tuple(
        _fit_covariate(name, cells, groups or range(len(cells)))
        for name, cells in zip(names, select_columns(names, columns), strict=True)
    )


def _fit_covariate(name: str, cells: list[str], groups: Sequence[Hashable]) -> Covariate:
    digest = hashlib.sha256(ascii(cells).encode()).hexdigest()[:8]
    counts = Counter(filter(None, cells))
    if len(set(cells)) < 2:
        raise InputError(f"The covariate {name} has the same value for every sample. Remove it.")
    texts = [value for value in counts if parse_number(value) is None]
    if len(counts) > 1 and 2 * len(texts) < len(counts):
        numbers = np.array(_parse_numbers(name, list(counts.elements())))
        return Covariate(name=name, digest=digest, mean=numbers.mean(), scale=numbers.std() or 1)
    # A bundle stores the levels. A value of one group may be a patient's name, and no fold can validate it.
    group_counts = Counter(cell for cell, _ in set(zip(cells, groups, strict=True)))
    shared_counts = Counter({value: count for value, count in counts.items() if group_counts[value] > 1})
    if 2 * shared_counts.total() < counts.total():
        raise InputError(
            f"The covariate {name} is an identifier: most of its values occur in one sample or group only. "
            "Remove it from --covariates."
        )
    levels = sorted(value for value, _ in shared_counts.most_common(_MAX_LEVEL_COUNT))
    return Covariate(name=name, digest=digest, levels=tuple(levels))


def _parse_numbers(name: str, cells: Sequence[str]) -> list[float]:
    comma_cells = [cell for cell in cells if "," in cell]
    if comma_cells and all(map(_THOUSANDS.fullmatch, comma_cells)):
        raise InputError(
            f"The covariate {name} has the cell {comma_cells[0]!r}, whose comma may mark decimals or "
            "thousands. Write it with a decimal point and no comma."
        )
    numbers = [parse_number(cell) if cell else math.nan for cell in cells]
    if None in numbers:
        raise InputError(
            f"The covariate {name} holds numbers, but one cell is {cells[numbers.index(None)]!r}. "
            "Enter a number, or empty the cell."
        )
    return [number for number in numbers if number is not None]


def encode_covariates(covariates: Sequence[Covariate], columns: Columns) -> NDArray[np.float32]:
    """Return (samples, total width). An empty cell or an unknown category gives zeros."""
    blocks = []
    all_cells = select_columns((covariate.name for covariate in covariates), columns)
    for covariate, cells in zip(covariates, all_cells, strict=True):
        if covariate.levels:
            blocks.append(np.array(cells, object)[:, None] == np.array(covariate.levels, object))
        else:
            scores = (np.array(_parse_numbers(covariate.name, cells)) - covariate.mean) / covariate.scale
            blocks.append(np.nan_to_num(scores).clip(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)[:, None])
    return np.hstack(blocks, dtype=np.float32)


def append_covariates(features: NDArray[np.float32], values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return `features` (samples, ..., features), followed on the last axis by `values` (samples, width)."""
    values = np.expand_dims(values, tuple(range(1, features.ndim - 1)))
    return np.concatenate([features, np.broadcast_to(values, (*features.shape[:-1], values.shape[-1]))], -1)


def check_columns(covariates: Sequence[Covariate], columns: Columns) -> list[str]:
    """Return a note for each covariate with unknown categories. Raise `InputError` as encoding would."""
    encode_covariates(covariates, columns)
    notes = []
    all_cells = select_columns((covariate.name for covariate in covariates), columns)
    for covariate, cells in zip(covariates, all_cells, strict=True):
        if covariate.levels and (unknown := sorted(set(cells).difference(covariate.levels, [""]))):
            notes.append(
                f"The covariate {covariate.name} has no category {format_list(unknown)}, so such cells "
                "count as empty."
            )
    return notes
