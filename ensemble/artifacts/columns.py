"""columns.parquet and test_columns.parquet: the sheet's other columns. Bundles contain neither."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import pyarrow as pa

from ensemble.artifacts.paths import COLUMNS_FILE, TEST_COLUMNS_FILE
from tasks.data.covariates import Columns, gather_columns
from tasks.discovery.layout import Description
from tasks.io.parquet import read_parquet, write_parquet

if TYPE_CHECKING:  # Selection does not wait for the image libraries.
    from tasks.data.dataset import Dataset

type SplitName = Literal["train", "test"]

_FILES = {"train": COLUMNS_FILE, "test": TEST_COLUMNS_FILE}
_ID_HEADER = ""  # No stored column of the sheet has this header.


def extract_columns(dataset: Dataset, description: Description | None) -> Columns:
    """Return the sheet's columns, except those that hold each sample's id, label, fold or split."""
    samples = dataset.samples
    roles = [[getattr(sample, role) or "" for sample in samples] for role in ("id", "label", "fold", "split")]
    label_column = (description and description.label_column) or ""
    omitted = {_ID_HEADER, label_column, *label_column.split(",")}
    return {
        header: cells
        for header, cells in gather_columns(samples).items()
        if header not in omitted and not (any(cells) and cells in roles)
    }


def write_columns(
    directory: Path, dataset: Dataset, description: Description | None, split: SplitName
) -> None:
    """Store the result of `extract_columns` in a run directory, unless it is stored already."""
    columns = extract_columns(dataset, description)
    path = directory / _FILES[split]
    table = pa.table({_ID_HEADER: dataset.ids, **columns})
    is_outdated = not read_parquet(path).equals(table) if path.exists() else bool(columns)
    if is_outdated:
        write_parquet(path, table)


def read_columns(directory: Path, ids: Sequence[str], split: SplitName = "train") -> Columns:
    """Return the cells of the samples `ids`, in their order. Data without a sheet has no columns."""
    if not (path := directory / _FILES[split]).exists():
        return {}
    columns = read_parquet(path).to_pydict()
    rows = {name: row for row, name in enumerate(columns.pop(_ID_HEADER))}
    return {
        header: [cells[rows[name]] if name in rows else "" for name in ids]
        for header, cells in columns.items()
    }
