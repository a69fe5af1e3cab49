"""The paired difference between the cross-validated scores of two runs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ensemble.arrays import Floats
from ensemble.artifacts.paths import ENSEMBLE_FILE, FINGERPRINT_FILE, SAMPLES_FILE
from ensemble.artifacts.run_record import read_run_record
from ensemble.artifacts.schema import Ensemble, Estimate
from ensemble.config import Selection, order_classes
from ensemble.pool.pool import Pool
from ensemble.pool.readers import read_pool
from ensemble.pool.units import merge_units
from ensemble.scoring.bootstrap import bootstrap_scores, compute_interval, get_resampling_units
from ensemble.scoring.metrics import Metric, get_metric
from ensemble.selection.build import exclude_steered
from ensemble.selection.cross_validation import cross_validate_selection
from tasks.data.folds import merge_partitions
from tasks.io.parquet import read_parquet
from tasks.runtime.errors import InputError


class Comparison(NamedTuple):
    metric: Metric
    scores: tuple[float, float]
    difference: Estimate  # The second score minus the first.
    sample_count: int
    unit_count: int
    relabelled_count: int  # Shared samples that are left out, because their labels differ.
    has_same_groups: bool
    has_same_threshold_target: bool
    row_noun: str


class _Run(NamedTuple):
    pool: Pool
    selection: Selection
    rows_by_digest: dict[str, int]


def compare_runs(first_directory: Path, second_directory: Path) -> Comparison:
    """Return the comparison on the images that both runs have, under any names, with the same label."""
    first, second = runs = _read_run(first_directory), _read_run(second_directory)
    # Each property has the option of `select` that changes it, if there is one.
    properties: dict[tuple[str, str], Sequence[object]] = {
        ("classes", ""): [run.pool.classes for run in runs],
        ("metrics", "--metric"): [run.selection.metric for run in runs],
        ("unscored classes", ""): [sorted(run.selection.unscored) for run in runs],
        ("class orders", "--order"): [
            run.selection.metric == "kappa" and tuple(order_classes(run.pool.classes, run.selection.order))
            for run in runs
        ],
        ("units", "--unit"): [run.selection.unit or "none" for run in runs],
    }
    for (name, option), values in properties.items():
        if values[0] != values[1]:
            remedy = f" Run `ensemble-search select {option}` on one of them." if option else ""
            raise InputError(f"The runs have different {name}: {values[0]} and {values[1]}.{remedy}")
    targets = {
        (selection.positive, selection.sensitivity, selection.specificity)
        if selection.sensitivity or selection.specificity
        else None
        for _, selection, _ in runs
    }
    shared_digests = sorted(first.rows_by_digest.keys() & second.rows_by_digest.keys())
    rows = np.array([[run.rows_by_digest[digest] for digest in shared_digests] for run in runs], np.intp)
    if first.selection.unit:
        rows = np.unique(rows, axis=1)
    shared_count = rows.shape[1]
    rows = rows[:, first.pool.labels[rows[0]] == second.pool.labels[rows[1]]]
    if rows.shape[1] < 2:
        raise InputError(f"{first_directory} and {second_directory} share no images with the same label.")

    partitions = [
        (run_rows if run.pool.groups is None else run.pool.groups[run_rows]).tolist()
        for run, run_rows in zip(runs, rows, strict=True)
    ]
    units = merge_partitions(*partitions)
    outcomes = np.array([_predict_held_out(run)[run_rows] for run, run_rows in zip(runs, rows, strict=True)])
    metric = get_metric(first.selection, first.pool.classes)
    labels = first.pool.labels[rows[0]]
    scored = first.pool.get_scored_mask(first.selection.unscored)
    first_score, second_score = (metric.score_outcomes(values, labels, scored) for values in outcomes)
    resampling_units = get_resampling_units(units)
    draws = bootstrap_scores(metric, outcomes, labels, resampling_units, scored)
    return Comparison(
        metric,
        (first_score, second_score),
        compute_interval(second_score - first_score, draws[1] - draws[0], resampling_units),
        sample_count=len(labels),
        unit_count=int(units.max()) + 1,
        relabelled_count=shared_count - len(labels),
        has_same_groups=all(len(set(partition)) == units.max() + 1 for partition in partitions),
        has_same_threshold_target=len(targets) == 1 or metric.uses_probabilities,
        row_noun="unit" if first.selection.unit else "sample",
    )


def _read_run(directory: Path) -> _Run:
    record = read_run_record(directory)
    if not (directory / SAMPLES_FILE).exists():
        raise InputError(f"{directory} is a bundle, which has no out-of-fold predictions. Give its run.")
    pool = exclude_steered(replace(read_pool(directory), timing=record.timing), record.steered).sort_classes()
    selection = record.selection
    if (directory / ENSEMBLE_FILE).exists():  # `select` may have changed the run's settings.
        changes = Ensemble.read(directory / ENSEMBLE_FILE).model_dump(
            include=set(Selection.model_fields), exclude_unset=True
        )
        selection = selection.model_copy(update=changes)
    fingerprints = read_parquet(directory / FINGERPRINT_FILE, ["sample", "pixels"]).to_pydict()
    digests = dict(zip(*fingerprints.values(), strict=True))
    merged = merge_units(pool, selection.unit)
    rows = range(len(pool.samples)) if merged.unit_indices is None else merged.unit_indices.tolist()
    return _Run(
        merged, selection, {digests[sample]: row for sample, row in zip(pool.samples, rows, strict=True)}
    )


def _predict_held_out(run: _Run) -> Floats:
    """Return the held-out outcomes of the run's selection, in the order of its pool."""
    estimates = cross_validate_selection(run.pool, run.selection)
    return estimates.outcomes[estimates.rows.argsort()]
