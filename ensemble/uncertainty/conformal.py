"""Conformal prediction sets, calibrated on the out-of-fold probability of each sample's label."""

import math
from collections.abc import Sequence

import numpy as np

from ensemble.arrays import Floats, Mask

_MAX_STORED_COUNT = 1000


def summarize_label_probabilities(probabilities: Floats) -> tuple[float, ...]:
    """Return evenly spaced order statistics of probabilities: (samples,), rounded to four digits."""
    step = -(-len(probabilities) // _MAX_STORED_COUNT)
    return tuple(float(f"{value:.4g}") for value in np.sort(probabilities)[step - 1 :: step])


def compute_prediction_sets(
    probabilities: Floats, label_probabilities: Sequence[float], coverage: float
) -> Mask:
    """Return the mask (samples, classes) of sets that hold the true class with probability `coverage`.

    A set always holds the most probable class. `label_probabilities` are in ascending order.
    """
    rank = math.floor((len(label_probabilities) + 1) * (1 - coverage) + 1e-9)
    threshold = label_probabilities[min(rank, len(label_probabilities)) - 1] if rank else 0
    sets: Mask = probabilities >= np.minimum(threshold, probabilities.max(axis=1, keepdims=True))
    return sets
