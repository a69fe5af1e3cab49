"""ROC and precision-recall curves of one class against the rest, and the areas under them.

The distinct scores of the positive samples divide the score axis into bins, in descending order: above the
first score, equal to it, between it and the second, and so on. Both curves depend only on the weight of the
negative and the positive samples in each bin.
"""

from typing import NamedTuple

import numpy as np

from ensemble.arrays import Floats, Ints, Mask


class Curve(NamedTuple):
    """Each field is (..., bins): the rate if that bin and all before it are predicted as positive."""

    false_positive_rate: Floats
    recall: Floats
    precision: Floats

    @property
    def auc(self) -> Floats:
        """Return the area under the ROC curve, in which a tie counts as half a concordant pair."""
        heights = self.recall - np.diff(self.recall, prepend=0) / 2
        area: Floats = np.vecdot(np.diff(self.false_positive_rate, prepend=0), heights)
        return area

    @property
    def average_precision(self) -> Floats:
        area: Floats = np.vecdot(np.diff(self.recall, prepend=0), self.precision)
        return area


def assign_cells(scores: Floats, is_positive: Mask) -> tuple[Ints, int]:
    """Return each sample's cell, and the cell count. Bin b has negatives in cell 2b and positives in 2b+1."""
    limits = np.unique(-scores[is_positive])
    bins = limits.searchsorted(-scores, "left") + limits.searchsorted(-scores, "right")
    return 2 * bins + is_positive, 4 * len(limits) + 2


def compute_curve(cell_weights: Floats) -> Curve:
    """Return the curve of cell_weights: (..., cells), which must include negatives and positives."""
    negatives = cell_weights[..., ::2].cumsum(axis=-1)
    positives = cell_weights[..., 1::2].cumsum(axis=-1)
    predicted = negatives + positives
    precision = np.divide(positives, predicted, out=np.ones_like(predicted), where=predicted > 0)
    return Curve(negatives / negatives[..., -1:], positives / positives[..., -1:], precision)
