"""The scores of one class against the rest, with 95% intervals. Samples with equal `units` are related."""

from typing import NamedTuple

import numpy as np

from ensemble.arrays import Floats, Ints, Mask, slice_blocks
from ensemble.artifacts.schema import Estimate, Rates
from ensemble.scoring.bootstrap import (
    clip_interval,
    compute_interval,
    get_resampling_units,
    score_with_interval,
)
from ensemble.scoring.metrics import METRICS
from ensemble.scoring.roc import Curve, assign_cells, compute_curve

_DRAW_COUNT = 500
_MAX_CLUSTER_COUNT = 100  # More units are resampled in clusters, so the time is linear in the class count.


class ClassScores(NamedTuple):
    curve: Curve
    auc: Estimate
    average_precision: Estimate


def score_class(scores: Floats, is_positive: Mask, units: Ints) -> ClassScores | None:
    """Return the curve of scores: (samples,) with its areas, or None without positives or negatives."""
    if is_positive.all() or not is_positive.any():
        return None
    units = get_resampling_units(units)
    cells, cell_count = assign_cells(scores, is_positive)
    # Units are dealt to the clusters in order of their first cell, which does not depend on their names.
    order = cells.argsort(kind="stable")
    first_rows = np.unique(units[order], return_index=True)[1]
    rng = np.random.default_rng(0)
    clusters = (rng.permutation(len(first_rows)) % _MAX_CLUSTER_COUNT)[first_rows.argsort().argsort()][units]
    counts = np.zeros((clusters.max() + 1, cell_count))
    np.add.at(counts, (clusters, cells), 1)
    weights = rng.standard_exponential((_DRAW_COUNT, len(counts)))
    curves = (compute_curve(weights[block] @ counts) for block in slice_blocks(_DRAW_COUNT, cell_count))
    draws = np.hstack([(curve.auc, curve.average_precision) for curve in curves])
    curve = compute_curve(counts.sum(axis=0))
    positive_units, negative_units = (
        np.unique(units[mask], return_inverse=True)[1] for mask in (is_positive, ~is_positive)
    )

    def estimate_area(area: Floats, area_draws: Floats, limiting_units: Ints) -> Estimate:
        estimate = compute_interval(min(float(area), 1), area_draws, limiting_units)
        return clip_interval(METRICS["roc_auc"], estimate, len(limiting_units))

    # The side with fewer units limits the precision of the AUC.
    auc = estimate_area(curve.auc, draws[0], min(positive_units, negative_units, key=np.max))
    return ClassScores(curve, auc, estimate_area(curve.average_precision, draws[1], positive_units))


def estimate_rates(is_predicted: Mask, is_positive: Mask, units: Ints) -> Rates:
    """Return the sensitivity and the specificity of the positive predictions `is_predicted`."""

    def estimate_recall(rows: Mask) -> Estimate | None:
        if not rows.any():
            return None
        votes = np.eye(2)[is_predicted[rows].astype(np.intp)]
        labels = is_positive[rows].astype(np.intp)
        return score_with_interval(METRICS["accuracy"], votes, labels, units[rows], np.ones(2, bool))

    return Rates(sensitivity=estimate_recall(is_positive), specificity=estimate_recall(~is_positive))
