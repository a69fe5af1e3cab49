"""Fusion of the members' logits into the ensemble's probabilities."""

from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np

from ensemble.arrays import Floats
from ensemble.artifacts.schema import Member

# Relative to the top logit. A smaller probability is negligible, and its cube would be a subnormal float32,
# which is slow.
MIN_RELATIVE_LOGIT = -25


def fuse_logits(members: Sequence[Member], logits: Iterable[Floats], calibration: float = 1.0) -> Floats:
    """Return Σ weight · softmax(logits / temperature), raised to `calibration` and renormalised.

    logits: (members, samples, classes), or one member at a time. Returns (samples, classes).
    """
    probabilities = (
        scale_logits(member_logits, member.temperature)
        for member, member_logits in zip(members, logits, strict=True)
    )
    return fuse_probabilities(members, probabilities, calibration)


def fuse_probabilities(
    members: Sequence[Member], probabilities: Iterable[Floats], calibration: float
) -> Floats:
    """Return the result of `fuse_logits` from the `scale_logits` of each member."""
    weighted_probabilities = (
        member.weight * values for member, values in zip(members, probabilities, strict=True)
    )
    return apply_calibration(reduce(np.add, weighted_probabilities), calibration)


def scale_logits(logits: Floats, temperature: float) -> Floats:
    """Return softmax(logits / temperature) in float64. Both are (samples, classes)."""
    return softmax(np.divide(logits.T, temperature, dtype=float, order="C")).T


def apply_calibration(scores: Floats, calibration: float) -> Floats:
    """Return scores: (samples, classes) raised to `calibration` and renormalised, with the same argmax."""
    powered: Floats = (scores / scores.max(axis=1, keepdims=True)) ** calibration
    powered /= powered.sum(axis=1, keepdims=True)
    return powered


def softmax(logits: Floats) -> Floats:
    """Return the softmax over the class axis of logits: (..., classes, samples)."""
    probabilities: Floats = logits - logits.max(axis=-2, keepdims=True)
    np.exp(np.maximum(probabilities, MIN_RELATIVE_LOGIT, out=probabilities), out=probabilities)
    probabilities *= 1 / probabilities.sum(axis=-2, keepdims=True)
    return probabilities
