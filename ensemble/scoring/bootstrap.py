"""95% intervals from a Bayesian bootstrap over groups.

Each draw reweights the groups and drops none, so a rare class stays in every macro average.
"""

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit

from ensemble.arrays import Floats, Ints, Mask
from ensemble.artifacts.schema import Estimate
from ensemble.config import MetricName
from ensemble.scoring.metrics import METRICS, CountMetric, Metric
from ensemble.scoring.thresholds import Threshold
from ensemble.scoring.votes import ClassCounts, count_predictions

_BATCH_COUNT = 20
_DRAWS_PER_BATCH = 100
_PRIOR_SAMPLE_COUNT = 4


def get_resampling_units(units: Ints) -> Ints:
    """Return consecutive unit indices. A single unit cannot be resampled, so its samples are."""
    indices = np.unique(units, return_inverse=True)[1]
    return indices if indices.any() else np.arange(len(units))


def bootstrap_scores(metric: Metric, outcomes: Floats, labels: Ints, units: Ints, scored: Mask) -> Floats:
    """Return scores: (methods, draws) of each method's `extract_outcomes`, with the same draws for all."""
    order = labels.argsort(kind="stable")  # Sums by label then need no copy of the weights.
    labels = labels[order]
    units = units[order]
    rng = np.random.default_rng(0)
    batches = []
    for _ in range(_BATCH_COUNT):
        weights = rng.standard_exponential((_DRAWS_PER_BATCH, units.max() + 1)).take(units, axis=1)
        batches.append(
            [
                metric.score_reweighted(method_outcomes[order], labels, weights, scored)
                for method_outcomes in outcomes
            ]
        )
    return np.concatenate(batches, axis=1)


def compute_interval(score: float, draws: Floats, units: Ints) -> Estimate:
    """Return the central 95% of `draws`, centered on `score` and widened if there are few groups."""
    low, high = np.quantile(draws, [0.025, 0.975]) - draws.mean()
    group_sizes = np.bincount(units)
    # The effective group count is lower if the group sizes differ.
    width_factor = _compute_width_factor(max(group_sizes.sum() ** 2 / np.square(group_sizes).sum(), 2))
    return Estimate(score=score, low=score + width_factor * low, high=score + width_factor * high)


def extend_interval(estimate: Estimate, shift: float) -> Estimate:
    """Return the smallest interval that covers `estimate` both unshifted and shifted by `shift`."""
    return Estimate(
        score=estimate.score, low=estimate.low + min(shift, 0), high=estimate.high + max(shift, 0)
    )


def cover_class_recalls(
    metric: Metric, estimate: Estimate, outcomes: Floats, labels: Ints, scored: Mask
) -> Estimate:
    """Return the interval, widened to the scores at both ends of each class's binomial interval of recall.

    The draws only reweight observed outcomes, so they miss the errors that a rare class happened to avoid.
    """
    if not isinstance(metric, CountMetric):
        return estimate
    true_positives, predicted, support = _count_classes(outcomes, labels, len(scored))
    # Row c changes the true positives of class c, and the other classes' false positives by the opposite.
    is_changed = np.eye(len(scored))
    weights = (1 - is_changed) * (predicted - true_positives + 1e-9 * support)
    false_positive_shares = weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-9)
    scores = []
    lower_recalls = _compute_rate_bound(true_positives, support)
    upper_recalls = 1 - _compute_rate_bound(support - true_positives, support)
    for recalls in lower_recalls, upper_recalls:
        changes = np.round(support * recalls - true_positives, 9)[:, None]  # Exactly 0 at a recall of 0 or 1.
        counts = ClassCounts(
            true_positives + changes * is_changed,
            predicted + changes * (is_changed - false_positive_shares),
            support[None],
        )
        scores += metric.score_counts(counts, scored).tolist()
    return Estimate(score=estimate.score, low=min(estimate.low, *scores), high=max(estimate.high, *scores))


def estimate_class_size_gain(
    metric: Metric, outcomes: Floats, labels: Ints, units: Ints, scored: Mask
) -> float:
    """Return the score that the final predictor may gain from having every unit of each class.

    A held-out sample's class lacks that sample's unit, which matters if it has few. The odds of a class's
    recall are assumed to be proportional to its number of training units.
    """
    if not isinstance(metric, CountMetric):
        return 0
    true_positives, predicted, support = _count_classes(outcomes, labels, len(scored))
    unit_counts = np.bincount(np.unique([labels, units], axis=1)[0], minlength=len(scored))
    # The recall of a small class is often 0 or 1 by chance, so it is shrunk towards the overall recall.
    overall_recall = true_positives.sum() / max(float(support[unit_counts > 1].sum()), 1)
    recalls = (true_positives + _PRIOR_SAMPLE_COUNT * overall_recall) / (support + _PRIOR_SAMPLE_COUNT)
    # A class with one unit is never learned when it is held out, so it may gain the overall recall.
    rates = np.where(
        unit_counts > 1, recalls * (1 - recalls) / np.maximum(unit_counts - 1 + recalls, 1), overall_recall
    )
    gains = np.clip(support * rates, 0, support - true_positives)
    false_positives = predicted - true_positives
    corrected = true_positives + gains
    remaining_false_positives = false_positives * (1 - gains.sum() / max(false_positives.sum(), 1))
    counts = ClassCounts(
        np.array([true_positives, corrected]),
        np.array([predicted, corrected + remaining_false_positives]),
        support[None],
    )
    before, after = metric.score_counts(counts, scored)
    return float(after - before)


def _count_classes(outcomes: Floats, labels: Ints, class_count: int) -> list[Floats]:
    """Return each class's true positives, predictions and support."""
    counts = count_predictions(outcomes.astype(np.intp), labels, np.ones((1, len(labels))), class_count)
    return [values[0] for values in counts]


def _compute_rate_bound(successes: Floats, trials: Floats) -> Floats:
    """Return the lower end of the exact (Clopper-Pearson) 95% interval of a binomial rate."""
    return np.where(successes > 0, betaincinv(successes, trials - successes + 1, 0.025), 0)


def score_with_interval(
    metric: Metric | MetricName,
    probabilities: Floats,
    labels: Ints,
    units: Ints,
    scored: Mask,
    threshold: Threshold | None = None,
) -> Estimate:
    """Return the score of fixed predictions, with its interval. Samples with equal `units` are related."""
    metric = METRICS[metric] if isinstance(metric, str) else metric
    units = get_resampling_units(units)
    outcomes = metric.extract_outcomes(probabilities, labels, threshold)
    [draws] = bootstrap_scores(metric, outcomes[None], labels, units, scored)
    estimate = compute_interval(metric.score_outcomes(outcomes, labels, scored), draws, units)
    return clip_interval(metric, cover_class_recalls(metric, estimate, outcomes, labels, scored), len(labels))


def clip_interval(metric: Metric, estimate: Estimate, sample_count: int) -> Estimate:
    """Return the interval clipped to the range of `metric`.

    It has a minimum width, because the draws of a perfect score have no variance.
    """
    if np.isinf(metric.maximum):
        return estimate.model_copy(update={"low": max(estimate.low, metric.minimum)})
    # The exact binomial upper bound on the rate of an outcome that was never observed.
    unobserved_rate = 1 - 0.025 ** (1 / sample_count)
    score = estimate.score
    low = min(estimate.low, score - unobserved_rate * (score - metric.minimum))
    high = max(estimate.high, score + unobserved_rate * (metric.maximum - score))
    return Estimate(score=score, low=max(low, metric.minimum), high=min(high, metric.maximum))


def _compute_width_factor(group_count: float) -> float:
    """Return the ratio of Student's t to the normal quantile, corrected for the draws' low variance."""
    return float(
        stdtrit(group_count - 1, 0.975) / ndtri(0.975) * np.sqrt((group_count + 1) / (group_count - 1))
    )
