"""The metrics, as scikit-learn defines them, for one set of predictions or for many at once.

`scored: (classes,)` masks the classes that enter a macro average; None is all.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import override

import numpy as np

from ensemble.arrays import Floats, Ints, Mask
from ensemble.artifacts.schema import Fusion
from ensemble.config import MetricName, Selection, order_classes
from ensemble.scoring.roc import assign_cells, compute_curve
from ensemble.scoring.thresholds import Threshold, predict_classes
from ensemble.scoring.votes import ClassCounts, count_predictions, count_votes, sum_by_bin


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
    def extract_outcomes(
        self, probabilities: Floats, labels: Ints, threshold: Threshold | None = None
    ) -> Floats:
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


class _ClassMetric(Metric, ABC):
    """A metric of the predicted classes. An outcome is the index of the predicted class."""

    @property
    @override
    def uses_probabilities(self) -> bool:
        return False

    @override
    def extract_outcomes(
        self, probabilities: Floats, labels: Ints, threshold: Threshold | None = None
    ) -> Floats:
        return predict_classes(probabilities, threshold).astype(float)


@dataclass(frozen=True, kw_only=True)
class CountMetric(_ClassMetric):
    """A metric of the counts by class."""

    score_counts: Callable[[ClassCounts, Mask | None], Floats]  # Returns (sets,).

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


@dataclass(frozen=True, kw_only=True)
class QuadraticKappa(_ClassMetric):
    """Cohen's kappa with quadratic weights: 1 − the mean squared error of the rank ÷ that of chance."""

    ranks: tuple[int, ...] = ()  # Of each class. The default is its index.

    @override
    def score_reweighted(
        self, outcomes: Floats, labels: Ints, weights: Floats, scored: Mask | None = None
    ) -> Floats:
        predicted = self._get_ranks(outcomes.astype(np.intp))
        return _compute_kappa(predicted, predicted**2, self._get_ranks(labels), weights)

    @override
    def score_many(
        self, blocks: Iterable[Floats], labels: Ints, scored: Mask | None = None, power: int | None = None
    ) -> Floats:
        """With `power`, each vote is split in proportion to the probabilities raised to it."""
        scores = []
        for block in blocks:
            if power:
                ranks = self._get_ranks(np.arange(block.shape[1]))
                votes = np.power(block, power, dtype=float)
                predicted, squares = (values @ votes / votes.sum(axis=1) for values in (ranks, ranks**2))
            else:
                predicted = self._get_ranks(block.argmax(axis=1))
                squares = predicted**2
            scores.append(_compute_kappa(predicted, squares, self._get_ranks(labels), np.ones(len(labels))))
        return np.concatenate(scores)

    def _get_ranks(self, indices: Ints) -> Floats:
        return np.array(self.ranks, float)[indices] if self.ranks else indices.astype(float)


def _compute_kappa(predicted: Floats, squares: Floats, ranks: Floats, weights: Floats) -> Floats:
    """Return kappa from the predicted rank, its square, the label's rank and the weight: (..., samples)."""

    def average(values: Floats) -> Floats:
        mean: Floats = np.vecdot(weights, values) / weights.sum(axis=-1)
        return mean

    product = average(predicted) * average(ranks)
    return _divide_or_zero(
        2 * (average(predicted * ranks) - product), average(squares + ranks**2) - 2 * product
    )


class LogLoss(Metric):
    """The mean negative log probability of the label. An outcome is that probability."""

    @override
    def extract_outcomes(
        self, probabilities: Floats, labels: Ints, threshold: Threshold | None = None
    ) -> Floats:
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
    def extract_outcomes(
        self, probabilities: Floats, labels: Ints, threshold: Threshold | None = None
    ) -> Floats:
        return probabilities

    @override
    def score_reweighted(
        self, outcomes: Floats, labels: Ints, weights: Floats, scored: Mask | None = None
    ) -> Floats:
        areas = []
        for index, scores in enumerate(outcomes.T):
            is_positive = labels == index
            if (scored is None or scored[index]) and is_positive.any() and not is_positive.all():
                cells, cell_count = assign_cells(scores, is_positive)
                order = cells.argsort()
                cell_weights = sum_by_bin(weights.take(order, axis=1), cells[order], cell_count)
                areas.append(compute_curve(cell_weights).auc)
        return np.mean(areas, axis=0) if areas else np.zeros(len(weights))

    @override
    def score_many(self, blocks: Iterable[Floats], labels: Ints, scored: Mask | None = None) -> Floats:
        """Return the scores from rank sums, which need one sort for all sets and classes of a block."""
        scores = []
        for block in blocks:
            is_positive = labels == np.arange(block.shape[1])[:, None]
            support = is_positive.sum(axis=1, dtype=float)
            pair_counts = support * (len(labels) - support)
            # Positive floats sort as their bit patterns do. Shifting out the sign bit frees one for a flag.
            bits: Ints = block.view(f"u{block.itemsize}") << 1
            # A tie is in both counts, so it is half a concordant pair.
            margins = _count_ordered_pairs(bits | is_positive) - _count_ordered_pairs(bits | ~is_positive)
            scores.append(_compute_macro_average((pair_counts + margins) / 2, pair_counts[None], scored))
        return np.concatenate(scores)


def _count_ordered_pairs(keys: Ints) -> Floats:
    """Return the number: (sets, classes) of the pairs in which an odd key exceeds an even one."""
    odd_counts = (keys[0] & 1).sum(axis=1, dtype=float)
    rank_sums = (np.sort(keys) & 1) @ np.arange(keys.shape[-1], dtype=float)
    pair_counts: Floats = rank_sums - odd_counts * (odd_counts - 1) / 2
    return pair_counts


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
    "kappa": QuadraticKappa(
        title="Quadratic weighted kappa",
        compute_chance=lambda *_: 0,
        minimum=-1,
        weights_samples_equally=True,
    ),
}


def get_metric(source: Selection | Fusion, classes: Sequence[str]) -> Metric:
    """Return the metric of `source`, for labels that are indices into `classes`."""
    metric = METRICS[source.metric]
    if isinstance(metric, QuadraticKappa):
        return replace(metric, ranks=tuple(map(order_classes(classes, source.order).index, classes)))
    return metric


def compute_score(name: MetricName, probabilities: Floats, labels: Ints, scored: Mask | None = None) -> float:
    """Return the score of probabilities: (samples, classes) by the metric `name`."""
    return METRICS[name].score(probabilities, labels, scored)
