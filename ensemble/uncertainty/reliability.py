"""Reliability and deferral curves. `confidence` and `is_correct` have the shape (samples,)."""

from typing import NamedTuple

import numpy as np

from ensemble.arrays import Floats, Ints, Mask

_BIN_COUNT = 10


class Reliability(NamedTuple):
    """A reliability diagram. Each field is (bins,), for the non-empty confidence bins of width 0.1."""

    confidence: Floats
    accuracy: Floats
    samples: Ints

    @property
    def error(self) -> float:
        """Return the expected calibration error."""
        return float(np.average(np.abs(self.confidence - self.accuracy), weights=self.samples))


class Deferral(NamedTuple):
    """A deferral curve. Each field is (thresholds,), for the thresholds that any sample reaches."""

    threshold: Floats
    deferred_fraction: Floats  # The fraction of samples below the threshold.
    accuracy: Floats  # The accuracy on the samples that are not deferred.


def compute_reliability(confidence: Floats, is_correct: Mask) -> Reliability:
    """Return the mean confidence, accuracy and sample count of each non-empty bin."""
    bin_indices = np.minimum((confidence * _BIN_COUNT).astype(int), _BIN_COUNT - 1)
    _, bins, counts = np.unique(bin_indices, return_inverse=True, return_counts=True)
    return Reliability(np.bincount(bins, confidence) / counts, np.bincount(bins, is_correct) / counts, counts)


def compute_deferral(confidence: Floats, is_correct: Mask, thresholds: Floats) -> Deferral:
    """Return the deferred fraction and the remaining accuracy at each confidence threshold."""
    order = confidence.argsort()
    thresholds = thresholds[thresholds <= confidence.max()]
    deferred_counts = confidence[order].searchsorted(thresholds)
    correct_counts = is_correct[order][::-1].cumsum()[::-1]
    return Deferral(
        thresholds,
        deferred_counts / len(order),
        correct_counts[deferred_counts] / (len(order) - deferred_counts),
    )
