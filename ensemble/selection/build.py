"""Computing the content of ensemble.json from a pool."""

from collections.abc import Collection

import numpy as np

from ensemble.artifacts.paths import RUN_FILE
from ensemble.artifacts.reproduction import Reproduction
from ensemble.artifacts.schema import Ensemble, Validation
from ensemble.config import Selection
from ensemble.pool.pool import Pool
from ensemble.pool.units import merge_units
from ensemble.scoring.confusion import pack_confusion
from ensemble.scoring.diversity import compute_mean_q
from ensemble.scoring.metrics import METRICS, get_metric
from ensemble.selection.cross_validation import cross_validate_selection
from ensemble.selection.evaluation import Predictor, fit_fused_calibration, fit_threshold, predict_outcomes
from ensemble.selection.selector import select_members
from ensemble.uncertainty.conformal import summarize_label_probabilities
from tasks.runtime.errors import InputError


def build_ensemble(
    pool: Pool, selection: Selection, steered: Collection[str] = (), pinned: Reproduction | None = None
) -> Ensemble:
    """Return the ensemble selected on all rows, with an estimate of its score on new samples.

    `steered` names the members that an adaptive search proposed. They depend on the labels of every fold,
    through the models trained on those labels. They may be selected, but are excluded from the estimate.
    The members and the calibration of `pinned` replace those selected.
    """
    source_classes = pool.classes
    selection.check_classes(source_classes)
    pool = merge_units(pool.sort_classes(), selection.unit)
    if selection.positive and len(np.unique(pool.labels == pool.classes.index(selection.positive))) < 2:
        raise InputError(f"--positive {selection.positive!r} needs samples of that class and of others.")
    # Cross-validate first, so that the error for a too small `max_ms` suggests a value that the non-adaptive
    # members can meet.
    non_adaptive_pool = exclude_steered(pool, steered)
    estimates = cross_validate_selection(non_adaptive_pool, selection)
    members = estimates.members if non_adaptive_pool is pool else select_members(pool, selection)
    rows = pool.get_canonical_order()
    pool = pool.use_refit_logits()
    calibration = fit_fused_calibration(pool, members, rows)
    if pinned:
        members = list(pinned.members)
        calibration = pinned.calibration
    predictor = fit_threshold(pool, Predictor(members, calibration), rows, selection)
    metric = get_metric(selection, pool.classes)
    outcomes, predicted, label_probabilities = (
        predict_outcomes(pool, [predictor], rows, outcome_metric)[0]
        for outcome_metric in (metric, METRICS["accuracy"], METRICS["log_loss"])
    )
    scored = pool.get_scored_mask(selection.unscored)
    return Ensemble(
        classes=source_classes,
        **selection.model_dump(),
        members=tuple(members),
        calibration=calibration,
        threshold=predictor.threshold.probability if predictor.threshold else None,
        rates=estimates.rates,
        selection_score=metric.score_outcomes(outcomes, pool.labels[rows], scored),
        estimate=estimates.estimate,
        mean_q=compute_mean_q(pool.predict_classes(member.name for member in members) == pool.labels),
        baselines=estimates.baselines,
        lead=estimates.lead,
        steered=len(pool.members) - len(non_adaptive_pool.members),
        ms=pool.timing.sum_latency_ms(members) if pool.timing else None,
        probe=estimates.probe,
        fold_scores=estimates.fold_scores,
        validation=Validation(
            confusion=pack_confusion(predicted.astype(np.intp), pool.labels[rows], pool.classes),
            unit_count=len(rows) if pool.groups is None else len(np.unique(pool.groups)),
            label_probabilities=summarize_label_probabilities(label_probabilities),
        ),
    )


def exclude_steered(pool: Pool, steered: Collection[str]) -> Pool:
    """Return the pool of the estimate, which is `pool` itself if no member is in `steered`."""
    indices = np.flatnonzero(~np.isin(pool.members, list(steered)))
    if not len(indices):
        raise InputError(
            f"Cannot compute an unbiased estimate: all {len(pool.members)} members are listed under "
            f"`steered` in {RUN_FILE}. Add a grid or random-search member."
        )
    return pool if len(indices) == len(pool.members) else pool.take_subset(indices)
