"""Class proportions, corrected for the classifier's confusion matrix."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csr_array

from ensemble.arrays import Floats, Ints, slice_blocks

_DRAW_COUNT = 400
_MAX_ITERATION_COUNT = 60
_SAMPLES_PER_ITERATION = 8  # In the median class of the confusion matrix.
_MAX_DRAWN_VALUES = 2**24
_PRIOR_CELL_COUNT = 4
_MIN_VALUE = 1e-12  # Products of smaller values would be subnormal in float32, which is slow.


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
    rates = _normalize(confusion + prior / 10)
    estimate = _maximize_likelihood(_normalize(counts + 1e-3).T, rates, iteration_count).T
    effective_confusion = coo_array(confusion) * (unit_count / confusion.sum())
    bounds = [
        np.quantile(_draw_proportions(counts[block] + 2 * prior, effective_confusion), [0.025, 0.975], axis=0)
        for block in slice_blocks(len(counts), _DRAW_COUNT * class_count, _MAX_DRAWN_VALUES)
    ]
    low, high = np.concatenate(bounds, axis=2).mT
    return Proportions(estimate, np.minimum(low, estimate), np.maximum(high, estimate))


def _draw_proportions(counts: Floats, confusion: coo_array[np.float64]) -> Floats:
    """Return (draws, classes, groups) for counts: (groups, predicted classes)."""
    rng = np.random.default_rng(0)
    batches = []
    for batch in slice_blocks(_DRAW_COUNT, counts.size + confusion.nnz, 2**15):
        draw_count = len(range(_DRAW_COUNT)[batch])
        observed = _normalize(rng.gamma(counts.T, size=(draw_count, *counts.T.shape)))
        stacked = np.concatenate(observed, dtype=np.float32)
        rates = _draw_rates(confusion, draw_count, rng)
        batches.append(_maximize_likelihood(stacked, rates, _MAX_ITERATION_COUNT).reshape(observed.shape))
    return np.concatenate(batches)


def _draw_rates(
    confusion: coo_array[np.float64], draw_count: int, rng: np.random.Generator
) -> csr_array[np.float32]:
    """Return a block-diagonal matrix with one Dirichlet draw of the confusion rates in each block.

    The prior's one sample in each row is divided among a few random cells by stick-breaking. The matrix thus
    stays sparse, and the time grows with the observed errors and not with the square of the class count.
    """
    class_count = confusion.shape[0]
    shape = draw_count, class_count, _PRIOR_CELL_COUNT
    remainders = rng.standard_exponential((*shape[:2], 1)) * np.cumulative_prod(
        rng.random((*shape[:2], _PRIOR_CELL_COUNT - 1)), axis=2, include_initial=True
    )
    prior_weights = -np.diff(remainders, append=0).reshape(draw_count, -1)
    weights = np.hstack([rng.gamma(confusion.data, size=(draw_count, confusion.nnz)), prior_weights])
    offsets = class_count * np.arange(draw_count)[:, None]
    rows = (offsets + np.r_[confusion.row, np.arange(class_count).repeat(_PRIOR_CELL_COUNT)]).ravel()
    prior_columns = rng.integers(class_count, size=prior_weights.shape)
    columns = np.hstack([offsets + confusion.col, offsets + prior_columns]).ravel()
    rates = np.maximum(weights.ravel() / np.bincount(rows, weights.ravel())[rows], _MIN_VALUE)
    return csr_array((rates.astype(np.float32), (rows, columns)), shape=(draw_count * class_count,) * 2)


def _normalize(values: Floats) -> Floats:
    shares: Floats = np.maximum(values / values.sum(axis=1, keepdims=True), _MIN_VALUE)
    return shares


def _maximize_likelihood(
    observed: Floats, rates: Floats | csr_array[np.float32], iteration_count: int
) -> Floats:
    """Return the proportions that best explain observed ones: (classes, groups), by expectation maximization.

    Unlike the inverse of rates: (true classes, predicted classes), they are never negative.
    """
    transposed_rates = rates.T
    proportions = observed.copy()
    for _ in range(iteration_count):
        proportions *= rates @ (observed / np.maximum(transposed_rates @ proportions, _MIN_VALUE))
        np.maximum(proportions, _MIN_VALUE, out=proportions)
    return proportions
