"""The metrics, as scikit-learn defines them, for one set of predictions or for many at once.

`scored: (classes,)` masks the classes that enter a macro average; None is all.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import override

import numpy as np

from ensemble.arrays import Floats, Ints, Mask
from ensemble.config import MetricName
from ensemble.scoring.votes import ClassCounts, count_predictions, count_votes


@dataclass(frozen=True, kw_only=True)
class Metric(ABC):
    """A score of probabilities. Other modules use these properties and never compare metric names."""

    title: str
    # The score of a classifier that knows only the class frequencies, from those and `scored`.
    compute_chance: Callable[[Floats, Mask], float]
    sign: int = 1  # 1 if higher scores are better, and -1 if lower ones are.
    minimum: float = 0.0
    maximum: float = 1.0
    weights_samples_equally: bool = False  # False if a sample of a rare class has more influence.

    @property
    def uses_probabilities(self) -> bool:
        """Return whether temperatures and calibration can change the score."""
        return True

    @property
    def signed_optimum(self) -> float:
        """Return the best possible value of `sign` times the score."""
        return max(self.sign * self.minimum, self.sign * self.maximum)

    def score(self, probabilities: Floats, labels: Ints, scored: Mask | None = None) -> float:
        """Return the score of probabilities: (samples, classes)."""
        return self.score_outcomes(self.extract_outcomes(probabilities, labels), labels, scored)

    def score_outcomes(self, outcomes: Floats, labels: Ints, scored: Mask | None = None) -> float:
        """Return the score of a result of `extract_outcomes`."""
        return float(self.score_reweighted(outcomes, labels, np.ones((1, len(labels))), scored)[0])

    @abstractmethod
    def extract_outcomes(self, probabilities: Floats, labels: Ints) -> Floats:
        """Return the part (samples, ...) of probabilities: (samples, classes) that the score depends on."""

    @abstractmethod
    def score_reweighted(
        self, outcomes: Floats, labels: Ints, weights: Floats, scored: Mask | None = None
    ) -> Floats:
        """Return one score of `extract_outcomes`' result for each row of weights: (draws, samples)."""

    @abstractmethod
    def score_many(self, blocks: Iterable[Floats], labels: Ints, scored: Mask | None = None) -> Floats:
        """Return one score for each set of probabilities, given in blocks of (sets, classes, samples).

        Samples are the last axis so that every operation reads contiguous memory.
        """


@dataclass(frozen=True, kw_only=True)
class CountMetric(Metric):
    """A metric of the counts by class. An outcome is the index of the predicted class."""

    score_counts: Callable[[ClassCounts, Mask | None], Floats]  # Returns (sets,).

    @property
    @override
    def uses_probabilities(self) -> bool:
        return False

    @override
    def extract_outcomes(self, probabilities: Floats, labels: Ints) -> Floats:
        indices: Floats = probabilities.argmax(axis=1).astype(float)
        return indices

    @override
    def score_reweighted(
        self, outcomes: Floats, labels: Ints, weights: Floats, scored: Mask | None = None
    ) -> Floats:
        predicted = outcomes.astype(np.intp)
        class_count = int(max(predicted.max(), labels.max())) + 1 if scored is None else len(scored)
        return self.score_counts(count_predictions(predicted, labels, weights, class_count), scored)

    @override
    def score_many(self, blocks: Iterable[Floats], labels: Ints, scored: Mask | None = None) -> Floats:
        return self.score_counts(count_votes(blocks, labels), scored)


class LogLoss(Metric):
    """The mean negative log probability of the label. An outcome is that probability."""

    @override
    def extract_outcomes(self, probabilities: Floats, labels: Ints) -> Floats:
        return probabilities[np.arange(len(labels)), labels]

    @override
    def score_reweighted(
        self, outcomes: Floats, labels: Ints, weights: Floats, scored: Mask | None = None
    ) -> Floats:
        losses = -np.log(np.maximum(outcomes, np.finfo(outcomes.dtype).eps))
        return _divide_or_zero(np.inner(losses, weights), weights.sum(axis=-1))

    @override
    def score_many(self, blocks: Iterable[Floats], labels: Ints, scored: Mask | None = None) -> Floats:
        outcomes = np.concatenate([block[:, labels, np.arange(len(labels))] for block in blocks])
        return self.score_reweighted(outcomes, labels, np.ones(len(labels)))


class RocAuc(Metric):
    """The macro average of each class's ROC AUC against the rest. An outcome is all probabilities."""

    @override
    def extract_outcomes(self, probabilities: Floats, labels: Ints) -> Floats:
        return probabilities

    @override
    def score_reweighted(
        self, outcomes: Floats, labels: Ints, weights: Floats, scored: Mask | None = None
    ) -> Floats:
        return _compute_auc(outcomes.T, labels, weights, scored)

    @override
    def score_many(self, blocks: Iterable[Floats], labels: Ints, scored: Mask | None = None) -> Floats:
        return np.concatenate([_compute_auc(block, labels, None, scored) for block in blocks])


def _compute_auc(probabilities: Floats, labels: Ints, weights: Floats | None, scored: Mask | None) -> Floats:
    """Return the AUC of each set of (sets, classes, samples), or of (classes, samples) for each weighting."""
    is_positive = labels == np.arange(probabilities.shape[-2])[:, None]
    # Positive floats sort as their bit patterns do. Shifting out the sign bit frees one bit for a flag.
    bits: Ints = probabilities.view(f"u{probabilities.itemsize}") << 1
    sample_weights = np.ones((1, len(labels))) if weights is None else weights
    support = count_predictions(labels, labels, sample_weights, len(is_positive)).support
    pair_weights = support * (support.sum(axis=1, keepdims=True) - support)
    # A tie is in both sums, so it counts as half a concordant pair.
    concordant = _sum_ordered_pairs(bits | is_positive, weights)
    discordant = _sum_ordered_pairs(bits | ~is_positive, weights)
    return _compute_macro_average((pair_weights + concordant - discordant) / 2, pair_weights, scored)


def _sum_ordered_pairs(keys: Ints, weights: Floats | None) -> Floats:
    """Return the weight: (sets or draws, classes) of the pairs in which an odd key exceeds an even one."""
    if weights is None:
        odd_counts = (keys[0] & 1).sum(axis=1, dtype=float)
        rank_sums = (np.sort(keys) & 1) @ np.arange(keys.shape[-1], dtype=float)
        pair_counts: Floats = rank_sums - odd_counts * (odd_counts - 1) / 2
        return pair_counts
    sums = np.empty((len(weights), len(keys)))
    for index, class_keys in enumerate(keys):
        order = class_keys.argsort()
        is_odd = (class_keys[order] & 1) == 1
        even_weights = np.cumulative_sum(weights.take(order[~is_odd], axis=1), axis=1, include_initial=True)
        weights_below = even_weights.take((~is_odd).cumsum()[is_odd], axis=1)
        sums[:, index] = np.vecdot(weights_below, weights.take(order[is_odd], axis=1))
    return sums


def _compute_f1(counts: ClassCounts, scored: Mask | None) -> Floats:
    return _compute_macro_average(2 * counts.true_positives, counts.predicted + counts.support, scored)


def _compute_balanced_accuracy(counts: ClassCounts, scored: Mask | None) -> Floats:
    return _compute_macro_average(counts.true_positives, counts.support, scored)


def _compute_accuracy(counts: ClassCounts, _scored: Mask | None) -> Floats:
    return _divide_or_zero(counts.true_positives.sum(axis=1), counts.support.sum(axis=1))


def _compute_mcc(counts: ClassCounts, _scored: Mask | None) -> Floats:
    true_positives, predicted, support = counts
    predicted_variance, label_variance = (
        (totals * (totals.sum(axis=1, keepdims=True) - totals)).sum(axis=1) for totals in (predicted, support)
    )
    covariance = true_positives.sum(axis=1) * support.sum(axis=1) - (predicted * support).sum(axis=1)
    return _divide_or_zero(covariance, np.sqrt(predicted_variance * label_variance))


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


def _compute_entropy(frequencies: Floats, _scored: Mask) -> float:
    present = frequencies[frequencies > 0]
    return float(-present @ np.log(present))


METRICS: dict[MetricName, Metric] = {
    "f1_macro": CountMetric(
        title="Macro F1",
        score_counts=_compute_f1,
        compute_chance=lambda frequencies, scored: float(frequencies[scored].mean()),
    ),
    "accuracy": CountMetric(
        title="Accuracy",
        score_counts=_compute_accuracy,
        compute_chance=lambda frequencies, _: float(frequencies.max()),
        weights_samples_equally=True,
    ),
    "balanced_accuracy": CountMetric(
        title="Balanced accuracy",
        score_counts=_compute_balanced_accuracy,
        compute_chance=lambda frequencies, _: 1 / len(frequencies),
    ),
    "mcc": CountMetric(title="MCC", score_counts=_compute_mcc, compute_chance=lambda *_: 0, minimum=-1),
    "log_loss": LogLoss(
        title="Log loss",
        compute_chance=_compute_entropy,
        sign=-1,
        maximum=np.inf,
        weights_samples_equally=True,
    ),
    "roc_auc": RocAuc(title="ROC AUC", compute_chance=lambda *_: 0.5),
}


def compute_score(name: MetricName, probabilities: Floats, labels: Ints, scored: Mask | None = None) -> float:
    """Return the score of probabilities: (samples, classes) by the metric `name`."""
    return METRICS[name].score(probabilities, labels, scored)
