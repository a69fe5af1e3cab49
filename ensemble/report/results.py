"""results.csv: the out-of-fold prediction for each training sample, and the one for each test sample."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ensemble.arrays import Floats, Ints
from ensemble.artifacts.columns import SplitName, read_columns
from ensemble.artifacts.paths import RESULTS_FILE, SAMPLES_FILE
from ensemble.artifacts.schema import Ensemble
from ensemble.inference.predictions import format_table
from ensemble.pool.pool import Pool
from ensemble.pool.units import get_common_value, list_unit_rows, merge_units, read_test_units
from ensemble.report.curves import predict_out_of_fold
from ensemble.scoring.thresholds import get_threshold, predict_classes
from tasks.data.covariates import Columns
from tasks.data.folds import encode_values
from tasks.io.atomic import create_output_list, write_atomic
from tasks.io.parquet import read_parquet
from tasks.runtime.errors import InputError
from tasks.runtime.messages import result_logger


@dataclass(frozen=True)
class Results:
    """The scored rows of one split: one for each sample, or for each unit if the ensemble has units."""

    ids: list[str]
    classes: tuple[str, ...]
    labels: Ints
    probabilities: Floats  # (rows, classes)
    predicted: Ints
    groups: Ints  # A row without a group has its own.
    columns: Columns  # A cell that varies inside a unit is empty.


class _Split(NamedTuple):
    """Each field has one entry for each sample. The samples of a unit have the same probabilities."""

    ids: Sequence[str]
    labels: Sequence[str]
    probabilities: Floats
    groups: Sequence[str | None]
    folds: Sequence[int | None]
    excluded: Sequence[str]
    units: Sequence[str]  # The ids, if the ensemble has no units.
    columns: Columns


def read_results(directory: Path, pool: Pool, ensemble: Ensemble) -> dict[SplitName, Results]:
    """Return the results of each split that has scored samples. `pool` has one row for each sample."""
    pool = pool.sort_classes()
    threshold = get_threshold(ensemble, pool.classes)
    results = {}
    for name, split in _read_splits(directory, pool, ensemble).items():
        units = {
            unit: rows for unit, rows in list_unit_rows(split.units).items() if not split.excluded[rows[0]]
        }
        if first_rows := [rows[0] for rows in units.values()]:
            results[name] = Results(
                ids=list(units),
                classes=pool.classes,
                labels=np.array([pool.classes.index(split.labels[row]) for row in first_rows]),
                probabilities=split.probabilities[first_rows],
                predicted=predict_classes(split.probabilities[first_rows], threshold),
                groups=encode_values([split.groups[row] or row for row in first_rows]),
                columns={
                    header: [get_common_value(cells, rows, "") for rows in units.values()]
                    for header, cells in split.columns.items()
                },
            )
    return results


def write_results(directory: Path, pool: Pool, ensemble: Ensemble) -> None:
    """Write results.csv, unless the user wrote or edited the file. Probabilities are not rounded."""
    pool = pool.sort_classes()
    splits = _read_splits(directory, pool, ensemble)
    header = ["sample", "split", "label", "prediction", *(f"p_{name}" for name in pool.classes)]
    header += ["group", "fold", "excluded"]
    if ensemble.unit:
        header.append("unit")
    sheet_headers = list(dict.fromkeys(name for split in splits.values() for name in split.columns))
    for name in sheet_headers:
        # No column of the sheet may look like one of the others, also to a filter for "p_".
        column = f"sheet_{name}" if name.startswith("p_") else name
        while column in header or (column != name and column in sheet_headers):
            column = f"sheet_{column}"
        header.append(column)

    def iter_rows(name: SplitName, split: _Split) -> Iterator[list[object]]:
        predicted = predict_classes(split.probabilities, get_threshold(ensemble, pool.classes))
        columns = [split.groups, split.folds, split.excluded]
        if ensemble.unit:
            columns.append(split.units)
        columns += [split.columns.get(header, [""] * len(split.ids)) for header in sheet_headers]
        for sample, label, index, probabilities, *cells in zip(
            split.ids, split.labels, predicted, split.probabilities, *columns, strict=True
        ):
            yield [sample, name, label, pool.classes[index], *probabilities.tolist(), *cells]

    content = format_table(header, (row for item in splits.items() for row in iter_rows(*item))).encode()
    try:
        create_output_list(directory)  # The file has the user's columns, so its content cannot identify it.
        write_atomic(directory / RESULTS_FILE, content)
    except InputError as error:
        result_logger.info(f"Note: There is no {RESULTS_FILE} for this ensemble. {error}")


def _read_splits(directory: Path, pool: Pool, ensemble: Ensemble) -> dict[SplitName, _Split]:
    scored_pool = merge_units(pool, ensemble.unit).use_refit_logits()
    rows = np.arange(len(pool.samples)) if scored_pool.unit_indices is None else scored_pool.unit_indices
    groups: dict[str, str | None] = {}
    if (directory / SAMPLES_FILE).exists():
        table = read_parquet(directory / SAMPLES_FILE, ["sample", "group"])
        groups = dict(zip(*table.to_pydict().values(), strict=True))
    splits: dict[SplitName, _Split] = {}
    splits["train"] = _Split(
        ids=pool.samples,
        labels=[pool.classes[index] for index in pool.labels],
        probabilities=predict_out_of_fold(scored_pool, ensemble.members, ensemble.calibration)[rows],
        groups=list(map(groups.get, pool.samples)),
        folds=[None] * len(rows) if pool.folds is None else pool.folds.tolist(),
        excluded=[""] * len(rows),
        units=[scored_pool.samples[row] for row in rows],
        columns=pool.columns,
    )
    samples, units = read_test_units(directory, ensemble.unit) if ensemble.has_test_results else ([], None)
    if samples and samples[0].probabilities:
        ids = [sample.sample for sample in samples]
        splits["test"] = _Split(
            ids=ids,
            labels=[str(sample.label) for sample in samples],
            probabilities=np.array([sample.probabilities for sample in samples]),
            groups=[sample.group for sample in samples],
            folds=[None] * len(ids),
            excluded=[sample.excluded for sample in samples],
            units=units or ids,
            columns=read_columns(directory, ids, "test"),
        )
    return splits
