"""Cross-validation of the selection: its score on samples that it did not use."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, get_args

import numpy as np

from ensemble.arrays import Floats, Ints
from ensemble.artifacts.member_names import parse_member_name
from ensemble.artifacts.schema import Estimate, Member, Rates
from ensemble.config import Baseline, Selection
from ensemble.pool.pool import Pool
from ensemble.scoring.bootstrap import (
    bootstrap_scores,
    clip_interval,
    compute_interval,
    cover_class_recalls,
    estimate_class_size_gain,
    extend_interval,
    get_resampling_units,
)
from ensemble.scoring.class_scores import estimate_rates
from ensemble.scoring.metrics import METRICS, get_metric
from ensemble.selection.constraints import build_constraints
from ensemble.selection.evaluation import Predictor, fit_fused_calibration, fit_threshold, predict_outcomes
from ensemble.selection.selector import Selector
from ensemble.selection.splits import get_unit_indices, iter_splits
from tasks.runtime.resources import get_core_count

BASELINES: tuple[Baseline, ...] = get_args(Baseline)
_MAX_THREADS = 4  # Each thread holds a copy of its rows of the pool.


class Estimates(NamedTuple):
    estimate: Estimate
    baselines: dict[Baseline, Estimate]
    lead: Estimate
    members: list[Member]  # The selection on all rows.
    probe: Estimate | None
    fold_scores: tuple[float, ...]
    rows: Ints  # Of the pool, in the order of `outcomes`.
    outcomes: Floats  # The held-out `extract_outcomes`, also where the estimate is capped.
    rates: Rates | None


def cross_validate_selection(pool: Pool, selection: Selection) -> Estimates:
    """Cross-validate the selection and each baseline on the same splits.

    Each part of a fold is scored by a selection on the other parts of that fold; see `iter_splits`. Heads
    that are refitted are scored as shipped: fitted on all folds, but without the scored sample's group.
    """
    pool = pool.sort_classes()
    metric = get_metric(selection, pool.classes)
    scored = pool.get_scored_mask(selection.unscored)
    splits = list(iter_splits(pool))
    rows = np.concatenate([evaluation_indices for _, evaluation_indices in splits])
    labels = pool.labels[rows]
    units = get_resampling_units(get_unit_indices(pool, rows))
    with ThreadPoolExecutor(min(get_core_count(), _MAX_THREADS)) as executor:
        all_splits = [(pool.get_canonical_order(), rows), *splits]
        (members, in_sample, _), *split_results = executor.map(
            lambda split: _select_and_predict(pool, selection, *split), all_splits
        )
    held_out = np.concatenate([outcomes for _, outcomes, _ in split_results], axis=1)
    rates = None
    if selection.positive is not None:
        index = pool.classes.index(selection.positive)
        predicted = np.concatenate([classes for *_, classes in split_results])
        rates = estimate_rates(predicted == index, labels == index, units)
    uncapped_outcomes = held_out[0].copy()
    scores, in_sample_scores = (
        np.array([metric.score_outcomes(outcomes, labels, scored) for outcomes in method_outcomes])
        for method_outcomes in (held_out, in_sample)
    )
    # Per-fold selection can exploit variance between fold models, which the final selection cannot. Cap each
    # cross-validated score at the in-sample score of the final selection, which is then the more accurate.
    exceeds_in_sample = metric.sign * (scores - in_sample_scores) > 0
    held_out[exceeds_in_sample] = in_sample[exceeds_in_sample]
    scores[exceeds_in_sample] = in_sample_scores[exceeds_in_sample]
    draws = bootstrap_scores(metric, held_out, labels, units, scored)

    # The scores come from selections on m = `selection_row_count` rows, and the final selection uses all n =
    # `row_count`. If a selection on n rows is c/n below the optimum and its in-sample score c/n above it
    # (Akaike's argument), its true score lies (n − m)/(n + m) of the way from the held-out score to the in-
    # sample score. Only the interval relies on this assumption.
    gaps = in_sample_scores - scores
    row_count = len(pool.samples)
    selection_row_count = np.mean([len(selection_indices) for selection_indices, _ in splits])
    headline, *baselines = (
        clip_interval(
            metric,
            extend_interval(
                cover_class_recalls(
                    metric, compute_interval(value, method_draws, units), outcomes, labels, scored
                ),
                gap * (row_count - selection_row_count) / (row_count + selection_row_count)
                + estimate_class_size_gain(metric, outcomes, labels, units, scored),
            ),
            len(rows),
        )
        for value, outcomes, method_draws, gap in zip(scores, held_out, draws, gaps, strict=True)
    )
    single_index = 1 + BASELINES.index("best_single")
    sign = metric.sign
    lead = compute_interval(
        sign * (scores[0] - scores[single_index]), sign * (draws[0] - draws[single_index]), units
    )
    probe = baselines.pop() if len(baselines) > len(BASELINES) else None
    fold_masks = [] if pool.folds is None else [pool.folds[rows] == fold for fold in np.unique(pool.folds)]
    fold_scores = [metric.score_outcomes(held_out[0, mask], labels[mask], scored) for mask in fold_masks]
    named_baselines = dict(zip(BASELINES, baselines, strict=True))
    return Estimates(
        headline, named_baselines, lead, members, probe, tuple(fold_scores), rows, uncapped_outcomes, rates
    )


def find_probe(pool: Pool) -> str | None:
    """Return the member with the head "probe" that has the highest resolution, if there is one."""
    names = [
        name for name in map(parse_member_name, sorted(pool.members)) if name.size and name.head == "probe"
    ]
    return next(
        (f"{name.candidate}-{name.head}" for name in sorted(names, key=lambda name: -int(name.size))), None
    )


def _select_and_predict(
    pool: Pool, selection: Selection, selection_indices: Ints, evaluation_indices: Ints
) -> tuple[list[Member], Floats, Floats]:
    """Return the selected members, the outcomes, and the members' predicted classes if one is positive.

    The outcomes are (methods, evaluation rows, ...), with the baselines and the probe last.
    """
    if len(selection_indices):
        selector = Selector(pool, selection_indices, selection)
        selections = [
            selector.run_method(selection.method, selector.constraints),
            *map(selector.run_method, BASELINES),
        ]
    else:
        selections = [
            _select_without_labels(pool, selection.max_ms),
            *[_select_without_labels(pool, None)] * len(BASELINES),
        ]
    if probe := find_probe(pool):
        selections.append([Member(name=probe, weight=1, temperature=1)])
    metric = get_metric(selection, pool.classes)
    has_threshold = selection.sensitivity or selection.specificity
    is_calibrated = len(selection_indices) and (metric.uses_probabilities or has_threshold)
    predictors = [
        Predictor(members, fit_fused_calibration(pool, members, selection_indices) if is_calibrated else 1.0)
        for members in selections
    ]
    pool = pool.use_refit_logits()
    if has_threshold:
        # One fold has too few rows for an extreme quantile, and a single quantile of the other folds can
        # leak almost nothing. The in-sample split has no other rows, and uses all.
        rows = np.union1d(np.setdiff1d(np.arange(len(pool.samples)), evaluation_indices), selection_indices)
        predictors = [fit_threshold(pool, predictor, rows, selection) for predictor in predictors]
    predicted: Floats = np.empty(0)
    if selection.positive is not None:
        [predicted] = predict_outcomes(pool, predictors[:1], evaluation_indices, METRICS["accuracy"])
    return selections[0], predict_outcomes(pool, predictors, evaluation_indices, metric), predicted


def _select_without_labels(pool: Pool, max_ms: float | None) -> list[Member]:
    """Return a selection that uses no labels: every member, or the fastest ones within `max_ms`."""
    names = sorted(pool.members)
    if max_ms is not None:
        constraints = build_constraints(names, pool.timing, max_ms)
        names = [
            names[index]
            for index in constraints.add_while_allowed(
                sorted(range(len(names)), key=constraints.get_latency_ms)
            )
        ]
    return [Member(name=name, weight=1, temperature=1) for name in names]
