"""The metrics, as scikit-learn defines them, for one set of predictions or for many at once.

`scored: (classes,)` masks the classes that enter macro F1, balanced accuracy and ROC AUC; None is all.
Of tied classes, the one with the lowest index is predicted.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ensemble.arrays import Floats, Ints, Mask
from ensemble.artifacts.schema import Confusion
from ensemble.config import Metric


class ClassRates(NamedTuple):
    """One-vs-rest rates. Each field is (classes,), and NaN where the rate is undefined."""

    precision: Floats
    recall: Floats
    f1: Floats
    specificity: Floats


def compute_score(metric: Metric, probabilities: Floats, labels: Ints, scored: Mask | None = None) -> float:
    """Return the score of probabilities: (samples, classes). Log loss is not negated: lower is better."""
    return score_outcomes(metric, extract_outcomes(metric, probabilities, labels), labels, scored)


def extract_outcomes(metric: Metric, probabilities: Floats, labels: Ints) -> Floats:
    """Return the part of probabilities: (samples, classes) that `metric` depends on.

    That is all of it for ROC AUC. Otherwise it is (samples,): the probability of the label for log
    loss, and the index of the predicted class for the other metrics.
    """
    if metric == "roc_auc":
        return probabilities
    if metric == "log_loss":
        return probabilities[np.arange(len(labels)), labels]
    indices: Floats = probabilities.argmax(axis=1).astype(float)
    return indices


def score_outcomes(metric: Metric, outcomes: Floats, labels: Ints, scored: Mask | None = None) -> float:
    """Return the score of a result of `extract_outcomes`."""
    return float(score_reweighted(metric, outcomes, labels, np.ones((1, len(labels))), scored)[0])


def compute_confusion_matrix(predicted: Ints, labels: Ints, class_count: int) -> Ints:
    """Return the sample counts: (true class, predicted class)."""
    cells = np.ravel_multi_index((labels, predicted), (class_count, class_count))
    return np.bincount(cells, minlength=class_count**2).reshape(class_count, class_count)


def pack_confusion(predicted: Ints, labels: Ints, classes: Sequence[str]) -> Confusion:
    """Return the confusion matrix in the form that ensemble.json stores."""
    counts = compute_confusion_matrix(predicted, labels, len(classes))
    return tuple(
        (classes[row], classes[column], int(counts[row, column]))
        for row, column in np.argwhere(counts).tolist()
    )


def unpack_confusion(confusion: Confusion, classes: Sequence[str]) -> Ints:
    indices = {name: index for index, name in enumerate(classes)}
    counts = np.zeros((len(classes), len(classes)), np.int64)
    for label, prediction, count in confusion:
        counts[indices[label], indices[prediction]] = count
    return counts


def compute_class_rates(counts: Ints) -> ClassRates:
    """Return the rates of a confusion matrix: (true class, predicted class)."""
    true_positives = counts.diagonal()
    predicted = counts.sum(axis=0)
    support = counts.sum(axis=1)
    negatives = counts.sum() - support
    with np.errstate(invalid="ignore"):
        return ClassRates(
            precision=true_positives / predicted,
            recall=true_positives / support,
            f1=np.divide(*_get_f1_fraction(true_positives, predicted, support)),
            specificity=(negatives - predicted + true_positives) / negatives,
        )


def get_metric_sign(metric: Metric) -> int:
    """Return 1 if higher values of `metric` are better, and -1 otherwise."""
    return -1 if metric == "log_loss" else 1


def score_reweighted(
    metric: Metric, outcomes: Floats, labels: Ints, weights: Floats, scored: Mask | None = None
) -> Floats:
    """Return one score of `extract_outcomes`' result for each row of weights: (draws, samples)."""
    if metric == "log_loss":
        return compute_log_loss(outcomes, weights)
    if metric == "roc_auc":
        return _compute_weighted_auc(outcomes.T, labels, weights, scored)
    predicted = outcomes.astype(np.intp)
    class_count = int(max(predicted.max(), labels.max())) + 1 if scored is None else len(scored)
    # Each predicted class has two bins: false positives and true positives.
    sums = _sum_by_bin(weights, 2 * predicted + (predicted == labels), 2 * class_count)
    false_positives = sums[:, ::2]
    true_positives = sums[:, 1::2]
    return score_counts(
        metric,
        true_positives,
        true_positives + false_positives,
        _sum_by_bin(weights, labels, class_count),
        scored,
    )


def score_many(
    metric: Metric,
    blocks: Iterable[Floats],
    labels: Ints,
    scored: Mask | None = None,
    *,
    power: int | None = None,
) -> Floats:
    """Return one score for each set of probabilities, given in blocks of (sets, classes, samples).

    Samples are the last axis so that every operation reads contiguous memory. With `power`, count-based
    metrics use expected counts, which makes them smooth. Log loss and ROC AUC ignore `power`.
    """
    if metric == "log_loss":
        label_probabilities = np.concatenate([block[:, labels, np.arange(len(labels))] for block in blocks])
        return compute_log_loss(label_probabilities, np.ones(len(labels)))
    if metric == "roc_auc":
        return np.concatenate([_compute_rank_auc(block, labels, scored) for block in blocks])
    true_positives, predicted = count_votes(blocks, labels, power)
    support = np.bincount(labels, minlength=true_positives.shape[1])[None].astype(float)
    return score_counts(metric, true_positives, predicted, support, scored)


def count_votes(blocks: Iterable[Floats], labels: Ints, power: int | None = None) -> Floats:
    """Return true positives and predictions by class: (2, sets, classes). See `score_many` for arguments."""
    label_votes, totals = zip(
        *(
            _count_expected_votes(block, labels, power) if power else count_top_class(block, labels)
            for block in blocks
        ),
        strict=True,
    )
    predicted = np.concatenate(totals, dtype=float)
    return np.array([_sum_by_bin(np.concatenate(label_votes), labels, predicted.shape[1]), predicted])


def count_top_class(block: Floats, labels: Ints) -> tuple[Mask, Ints]:
    """Return which samples are correct: (sets, samples), and each class's votes: (sets, classes)."""
    if block.strides[1] == block.itemsize:  # argmax is fast only on a contiguous axis.
        predicted = block.argmax(axis=1)
        return predicted == labels, np.array(
            [np.bincount(row, minlength=block.shape[1]) for row in predicted]
        )
    votes = _mask_top_class(block)
    totals = np.bitwise_count(np.packbits(votes, axis=2)).sum(axis=2, dtype=np.uint32)
    return _take_labels(votes, labels), totals


def _mask_top_class(probabilities: Floats) -> Mask:
    """Return the one-hot argmax over the classes of (sets, classes, samples), without strided reads."""
    top: Mask = probabilities == probabilities.max(axis=1, keepdims=True)
    if np.count_nonzero(top) > top[:, 0].size:  # Keep only the first of tied classes.
        is_assigned = top[:, 0].copy()
        for index in range(1, top.shape[1]):
            top[:, index] &= ~is_assigned
            is_assigned |= top[:, index]
    return top


def _count_expected_votes(block: Floats, labels: Ints, power: int) -> tuple[Floats, Floats]:
    """Return `count_top_class` with each vote split in proportion to the probabilities raised to `power`."""
    votes = block
    for bit in f"{power:b}"[1:]:  # Square and multiply, which is many times faster than np.power.
        votes = np.square(votes, out=None if votes is block else votes)
        if bit == "1":
            votes *= block
    scale = 1 / votes.sum(axis=1)
    return _take_labels(votes, labels) * scale, (votes @ scale[..., None])[..., 0]


def _take_labels[T: np.generic](votes: NDArray[T], labels: Ints) -> NDArray[T]:
    """Return each sample's vote for its label: (sets, samples), of votes: (sets, classes, samples)."""
    samples = np.arange(len(labels))
    if not votes.flags.c_contiguous:
        return votes[:, labels, samples]
    return votes.reshape(len(votes), -1).take(labels * np.intp(len(labels)) + samples, axis=1)


def _sum_by_bin(values: Floats | Mask, bins: Ints, bin_count: int) -> Floats:
    """Return the sums: (sets, bin_count) of values: (sets, samples), grouped by bins: (samples,)."""
    if (bins[1:] < bins[:-1]).any():
        return np.array([np.bincount(bins, row, bin_count) for row in values], float)
    sizes = np.bincount(bins, minlength=bin_count)
    used = np.flatnonzero(sizes)
    sums = np.zeros((len(values), bin_count))
    dtype = np.result_type(values, np.float32)
    sums[:, used] = np.add.reduceat(values, (sizes.cumsum() - sizes)[used], axis=1, dtype=dtype)
    return sums


def _get_f1_fraction[T: (Floats, Ints)](true_positives: T, predicted: T, support: T) -> tuple[T, T]:
    """Return the numerator and the denominator of each class's F1."""
    return 2 * true_positives, predicted + support


def score_counts(
    metric: Metric, true_positives: Floats, predicted: Floats, support: Floats, scored: Mask | None
) -> Floats:
    """Return one score a set. true_positives, predicted: (sets, classes); support: (sets or 1, classes)."""
    if metric == "f1_macro":
        return _compute_macro_average(*_get_f1_fraction(true_positives, predicted, support), scored)
    if metric == "balanced_accuracy":
        return _compute_macro_average(true_positives, support, scored)
    total = support.sum(axis=1)
    correct_count = true_positives.sum(axis=1)
    if metric == "accuracy":
        return _divide_or_zero(correct_count, total)
    variances = [
        (counts * (counts.sum(axis=1, keepdims=True) - counts)).sum(axis=1) for counts in (predicted, support)
    ]
    return _divide_or_zero(
        correct_count * total - (predicted * support).sum(axis=1), np.sqrt(variances[0] * variances[1])
    )


def compute_log_loss(label_probabilities: Floats, weights: Floats) -> Floats:
    """Return the weighted mean log loss of label_probabilities: (..., samples)."""
    losses: Floats = -np.log(np.maximum(label_probabilities, np.finfo(label_probabilities.dtype).eps))
    return _divide_or_zero(np.inner(losses, weights), weights.sum(axis=-1))


def _compute_weighted_auc(
    probabilities: Floats, labels: Ints, weights: Floats, scored: Mask | None
) -> Floats:
    """Return the one-vs-rest ROC AUC of probabilities: (classes, samples) for weights: (draws, samples)."""
    concordant, pair_weights = np.zeros((2, len(weights), len(probabilities)))
    for index, values in enumerate(probabilities):
        order = values.argsort()
        positives = order[labels[order] == index]
        negatives = order[labels[order] != index]
        cumulative_weights = np.cumulative_sum(weights.take(negatives, axis=1), axis=1, include_initial=True)
        positive_weights = weights.take(positives, axis=1)
        for side in ("left", "right"):  # A tie counts as half a concordant pair.
            weights_below = cumulative_weights.take(
                values[negatives].searchsorted(values[positives], side), axis=1
            )
            concordant[:, index] += np.vecdot(weights_below, positive_weights) / 2
        pair_weights[:, index] = cumulative_weights[:, -1] * positive_weights.sum(axis=1)
    return _compute_macro_average(concordant, pair_weights, scored)


def _compute_rank_auc(probabilities: Floats, labels: Ints, scored: Mask | None) -> Floats:
    """Return the unweighted one-vs-rest ROC AUC of (sets, classes, samples), with one sort a tie order."""
    is_positive = labels == np.arange(probabilities.shape[1])[:, None]
    # Positive floats sort as their bit patterns do. Shifting out the sign bit frees one bit for the label.
    bits = probabilities.astype(np.float32).view(np.uint32) << 1
    ranks = np.arange(len(labels), dtype=float)
    positive_count = is_positive.sum(axis=1)
    positive_rank_sum, negative_rank_sum = (
        (np.sort(bits | tie_breaker) & 1) @ ranks for tie_breaker in (is_positive, ~is_positive)
    )
    concordant = (
        positive_rank_sum + ranks.sum() - negative_rank_sum - positive_count * (positive_count - 1)
    ) / 2
    return _compute_macro_average(concordant, (positive_count * (len(labels) - positive_count))[None], scored)


def _compute_macro_average(numerators: Floats, denominators: Floats | Ints, scored: Mask | None) -> Floats:
    """Return the mean ratio over the scored classes for which it is defined."""
    is_included = denominators > 0 if scored is None else (denominators > 0) & scored
    return _divide_or_zero(
        (_divide_or_zero(numerators, denominators) * is_included).sum(axis=1), is_included.sum(axis=1)
    )


def _divide_or_zero(numerator: Floats, denominator: Floats | Ints) -> Floats:
    """Return numerator / denominator, or 0 where the denominator is not positive."""
    ratio: Floats = numerator / np.where(denominator > 0, denominator, np.inf)
    return ratio
