"""Class proportions, corrected for the classifier's confusion matrix."""

from typing import NamedTuple

import numpy as np

from ensemble.arrays import Floats, Ints, slice_blocks

_DRAW_COUNT = 400
_MAX_ITERATION_COUNT = 60
_SAMPLES_PER_ITERATION = 8  # In the median class of the confusion matrix.
_MAX_DRAWN_VALUES = 2**24


class Proportions(NamedTuple):
    """Estimates with their 95% intervals. Each field is (groups, classes)."""

    estimate: Floats
    low: Floats
    high: Floats


def estimate_proportions(counts: Ints, confusion: Ints, unit_count: int) -> Proportions:
    """Return the proportions of the true classes in the population of each group.

    counts: (groups, predicted classes). confusion: (true classes, predicted classes), out of fold.
    The interval is a Bayesian bootstrap of both, so it includes the uncertainty of the confusion matrix.
    Errors are correlated within a training group, so that matrix counts as `unit_count` observations.
    """
    class_count = len(confusion)
    prior = 1 / class_count  # One sample in total, so that an error that was never seen remains possible.
    # A full correction amplifies the noise of a small confusion matrix, so the estimate stops early.
    iteration_count = int(
        np.clip(np.median(confusion.sum(axis=1)) / _SAMPLES_PER_ITERATION, 1, _MAX_ITERATION_COUNT)
    )
    estimate = _maximize_likelihood(counts + 1e-3, confusion + prior / 10, iteration_count)
    effective_confusion = confusion * (unit_count / confusion.sum())
    bounds = []
    for block in slice_blocks(len(counts), _DRAW_COUNT * class_count, _MAX_DRAWN_VALUES):
        rng = np.random.default_rng(0)
        draws = [
            _maximize_likelihood(rng.gamma(counts[block] + 2 * prior), rng.gamma(effective_confusion + prior))
            for _ in range(_DRAW_COUNT)
        ]
        bounds.append(np.quantile(draws, [0.025, 0.975], axis=0))
    low, high = np.concatenate(bounds, axis=1)
    return Proportions(estimate, np.minimum(low, estimate), np.maximum(high, estimate))


def _maximize_likelihood(
    counts: Floats, confusion: Floats, iteration_count: int = _MAX_ITERATION_COUNT
) -> Floats:
    """Return the proportions that best explain `counts`, by expectation maximization from the raw ones.

    Unlike the inverse of the confusion matrix, they are never negative.
    """
    rates = confusion / confusion.sum(axis=1, keepdims=True)
    observed = counts / counts.sum(axis=1, keepdims=True)
    proportions = observed.copy()
    for _ in range(iteration_count):
        proportions *= (observed / np.maximum(proportions @ rates, 1e-30)) @ rates.T
    return proportions
