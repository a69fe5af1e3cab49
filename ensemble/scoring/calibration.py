"""Temperature scaling: fitting the factor on a member's logits that minimizes its log loss."""

import numpy as np

from ensemble.arrays import Floats, Ints
from ensemble.scoring.fusion import softmax

# This many rows are sufficient to fit one parameter for each member.
_MAX_ROWS = 1000
_MAX_STEPS = 30
# Bounds on the mean distance of a logit from the top logit, after scaling. An uninformative member gets the
# lower bound: its probabilities are nearly uniform, but keep their order.
_MIN_FACTOR = 0.01
_MAX_FACTOR = 100.0


def subsample_rows(row_count: int) -> slice:
    """Return the rows that a temperature is fitted on."""
    return slice(None, None, -(-row_count // _MAX_ROWS))


def fit_temperatures(logits: Floats, labels: Ints) -> Floats:
    """Return finite, positive temperatures: (members,) for logits: (members, classes, samples)."""
    rows = subsample_rows(len(labels))
    logits = np.ascontiguousarray(logits[..., rows])
    labels = labels[rows]
    gaps = logits - logits.max(axis=1, keepdims=True)
    spread = -gaps.mean(axis=(1, 2), dtype=float)
    spread[spread == 0] = 1
    gaps /= spread.astype(gaps.dtype)[:, None, None]
    # One pseudo-sample of unknown class keeps the optimum finite for a member without errors.
    target = (gaps[:, labels, np.arange(len(labels))].sum(axis=1) - 1) / (len(labels) + 1)

    # At the optimum, the expected gap equals the gap of the true class. The expected gap decays about
    # exponentially with the factor, so Newton's method is applied to its logarithm.
    factor = np.ones(len(gaps), gaps.dtype)
    for _ in range(_MAX_STEPS):
        weighted = softmax(gaps * factor[:, None, None]) * gaps
        expected = weighted.sum(axis=1)
        variance = np.einsum("mcs,mcs->m", weighted, gaps) - np.einsum("ms,ms->m", expected, expected)
        mean = np.minimum(expected.mean(axis=1), -1e-12)
        step = np.log(mean / target) * -mean / np.maximum(variance / len(labels), 1e-12)
        previous = factor
        factor = (factor + step).clip(factor / 4, factor * 4).clip(_MIN_FACTOR, _MAX_FACTOR)
        if np.abs(factor / previous - 1).max() < 0.01:
            break
    temperatures: Floats = spread / factor
    return temperatures


def fit_calibration(scores: Floats, labels: Ints) -> float:
    """Return the calibration exponent for fused scores: (samples, classes).

    An exponent on scores is equivalent to an inverse temperature on their logarithms.
    """
    rows = subsample_rows(len(labels))
    return float(1 / fit_temperatures(np.log(scores[rows].T)[None], labels[rows])[0])
