"""Layout of the confusion and Q matrices for matrix.svg. Matplotlib takes seconds to render their text."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ensemble.arrays import Floats, Ints

MAX_CLASSES = 40
_MAX_LABEL_WIDTH = 22  # in Latin letters
_CHARACTER_WIDTH = 7  # px, on average


class Cell(NamedTuple):
    row: int
    column: int
    text: str
    shade: float  # -1 to 1


class Matrix(NamedTuple):
    rows: list[str]
    columns: list[str]
    cells: list[Cell]
    row_title: str
    column_title: str

    @property
    def cell_size(self) -> int:
        """Return the side length of a cell in px."""
        return max(min(96, 300 // len(self.rows)), 4 + 6 * max(3, *(len(cell.text) for cell in self.cells)))

    @property
    def margins(self) -> tuple[int, int]:
        """Return the width in px of the longest row label and of the longest column label."""
        return _CHARACTER_WIDTH * max(map(_get_display_width, self.rows)), _CHARACTER_WIDTH * max(
            map(_get_display_width, self.columns)
        )


def build_confusion_matrix(counts: Ints, classes: Sequence[str]) -> Matrix:
    """Return the layout of `counts` (true, predicted), limited to the classes with the most errors."""
    error_counts = counts.sum(axis=0) + counts.sum(axis=1) - 2 * counts.diagonal()
    indices = np.sort(np.argsort(-error_counts, kind="stable")[:MAX_CLASSES])
    submatrix = counts[np.ix_(indices, indices)]
    totals = counts[indices].sum(axis=1)
    cells = [
        Cell(row, column, str(submatrix[row, column]), submatrix[row, column] / totals[row])
        for row, column in np.argwhere(submatrix).tolist()
    ]
    names = [truncate_label(classes[index]) for index in indices]
    return Matrix(names, names, cells, "Label", "Prediction")


def build_diversity_matrix(q: Floats, names: Sequence[str]) -> Matrix:
    """Return the layout of `q` (members, members), numbered as in the member table.

    The shading is light enough for dark text in every cell.
    """
    cells = [
        Cell(row, column, f"{value:.2f}".replace("0.", ".").replace("-", "−"), 0.7 * float(value))
        for (row, column), value in np.ndenumerate(q)
        if row != column
    ]
    numbers = [f"#{number}" for number in range(1, len(names) + 1)]
    rows = [f"{truncate_label(name, 13)} {number}" for number, name in zip(numbers, names, strict=True)]
    return Matrix(rows, numbers, cells, "", "Member")


def truncate_label(name: str, max_width: int = _MAX_LABEL_WIDTH) -> str:
    """Return `name` with its middle elided, since related names tend to differ at one end.

    Control characters become spaces, since XML does not allow them.
    """
    name = "".join(character if character.isprintable() else " " for character in name)
    if _get_display_width(name) <= max_width:
        return name
    end_length = (max_width - 1) * len(name) // _get_display_width(name) // 2
    return f"{name[:end_length]}…{name[-end_length:]}"


def _get_display_width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in ("W", "F") else 1 for character in text)
