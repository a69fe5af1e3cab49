"""Predicting a class from probabilities, with or without a threshold for one positive class."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ensemble.arrays import Floats, Ints
from ensemble.artifacts.schema import Fusion


class Threshold(NamedTuple):
    class_index: int
    probability: float


def get_threshold(ensemble: Fusion, classes: Sequence[str]) -> Threshold | None:
    if ensemble.positive is None or ensemble.threshold is None:
        return None
    return Threshold(classes.index(ensemble.positive), ensemble.threshold)


def predict_classes(probabilities: Floats, threshold: Threshold | None) -> Ints:
    """Return the positive class where it reaches `threshold`, and otherwise the top one of the others."""
    if threshold:
        probabilities = probabilities.copy()
        positive_probabilities = probabilities[:, threshold.class_index]
        positive_probabilities[:] = np.where(positive_probabilities >= threshold.probability, 2, -1)
    predicted: Ints = probabilities.argmax(axis=1)
    return predicted


def fit_lower_bound(scores: Floats, rate: float) -> float:
    """Return the bound that the fraction `rate` of new scores is expected to reach, as do that many `scores`.

    A new score falls below the k-th lowest of n with probability k / (n + 1), which is Weibull's quantile.
    The usual quantile would miss the rate by about 1 / n.
    """
    highest_bound = np.sort(scores)[min(math.floor(len(scores) * (1 - rate) + 1e-9), len(scores) - 1)]
    return float(min(np.quantile(scores, 1 - rate, method="weibull"), highest_bound))
