"""--unit: one prediction for all samples of a patient or slide, from the mean of each member's logits."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ensemble.arrays import Floats, Ints
from ensemble.artifacts.columns import read_columns
from ensemble.artifacts.holdout_samples import GROUP_REASON, HoldoutSample, read_test_samples
from ensemble.artifacts.paths import SAMPLES_FILE
from ensemble.pool.pool import Pool
from tasks.data.covariates import Columns
from tasks.io.parquet import read_parquet
from tasks.runtime.errors import InputError
from tasks.runtime.text import format_list


def capture_units(unit: str, ids: Sequence[str], columns: Columns) -> list[str]:
    """Return each sample's value of the option `unit`, which is a column or a pattern in `ids`."""
    # Imported here so that a selection without units does not wait for the image libraries.
    from tasks.discovery.sample import Sample
    from tasks.discovery.sources import capture_values

    samples = [
        Sample(name, (), cells=dict(zip(columns, cells, strict=True)))
        for name, *cells in zip(ids, *columns.values(), strict=True)
    ]
    names, _, problems = capture_values(samples, "--unit", unit)
    if problems:
        raise InputError(
            problems[0] + (f" The usable columns are {format_list(columns, 30)}." if columns else "")
        )
    return list(map(str, names))


def list_unit_rows(names: Sequence[str]) -> dict[str, list[int]]:
    """Return the rows of each unit, in order of first appearance."""
    rows: dict[str, list[int]] = {}
    for row, name in enumerate(names):
        rows.setdefault(name, []).append(row)
    return rows


def check_single_value(unit: str, names: Sequence[str], values: Sequence[Hashable], noun: str) -> None:
    """Raise InputError if the samples of a unit differ in `values`, which are their labels or folds."""
    mixed_names = [
        name for name, rows in list_unit_rows(names).items() if len({values[row] for row in rows}) > 1
    ]
    if mixed_names:
        raise InputError(
            f"--unit '{unit}' needs one {noun} for each unit, but {len(mixed_names):,} have several: "
            f"{format_list(mixed_names)}. Name a smaller unit, or give each unit one {noun}."
        )


def get_common_value[T](values: Sequence[T], rows: Sequence[int], default: T) -> T:
    """Return the value that all `rows` share, or else `default`."""
    return values[rows[0]] if all(values[row] == values[rows[0]] for row in rows) else default


def average_rows(values: Floats, unit_rows: Sequence[Sequence[int]]) -> Floats:
    """Return the mean (units, ...) of values: (samples, ...) over the rows of each unit."""
    sizes = np.array(list(map(len, unit_rows)))
    sums = np.add.reduceat(values[np.concatenate(unit_rows)], sizes.cumsum() - sizes, dtype=float)
    means: Floats = (sums.T / sizes).T.astype(values.dtype)
    return means


def merge_units(pool: Pool, unit: str | None) -> Pool:
    """Return the pool with one row for each unit, or `pool` itself if `unit` is None or already applied."""
    if unit is None or pool.unit_indices is not None:
        return pool
    from tasks.data.folds import encode_values, merge_partitions

    names = capture_units(unit, pool.samples, pool.columns)
    check_single_value(unit, names, pool.labels.tolist(), "label")
    if pool.folds is not None:
        check_single_value(unit, names, pool.folds.tolist(), "fold")
    rows_by_name = list_unit_rows(names)
    unit_rows = list(rows_by_name.values())
    first_rows: Ints = np.array([rows[0] for rows in unit_rows])

    def average_logits(logits: Floats) -> Floats:
        return np.array([average_rows(member_logits, unit_rows) for member_logits in logits])

    return replace(
        pool,
        samples=tuple(rows_by_name),
        labels=pool.labels[first_rows],
        logits=average_logits(pool.logits),
        refit_logits=None if pool.refit_logits is None else average_logits(pool.refit_logits),
        folds=None if pool.folds is None else pool.folds[first_rows],
        groups=None if pool.groups is None else merge_partitions(names, pool.groups.tolist())[first_rows],
        columns={
            header: [get_common_value(cells, rows, "") for rows in unit_rows]
            for header, cells in pool.columns.items()
        },
        unit_indices=encode_values(names),
    )


def read_test_units(directory: Path, unit: str | None) -> tuple[list[HoldoutSample], list[str] | None]:
    """Return a run's test samples and their units, if there is a `unit` option.

    A unit is excluded as a whole if it has an excluded sample or a training sample.
    """
    samples = read_test_samples(directory)
    if unit is None:
        return samples, None
    ids = [sample.sample for sample in samples]
    names = capture_units(unit, ids, read_columns(directory, ids, "test"))
    check_single_value(unit, names, [sample.label for sample in samples], "label")
    training_ids = read_parquet(directory / SAMPLES_FILE, ["sample"])["sample"].to_pylist()
    excluded_names = {name for name, sample in zip(names, samples, strict=True) if sample.excluded}
    excluded_names.update(capture_units(unit, training_ids, read_columns(directory, training_ids)))
    return [
        sample._replace(excluded=sample.excluded or f"{GROUP_REASON}{name}")
        if name in excluded_names
        else sample
        for name, sample in zip(names, samples, strict=True)
    ], names
