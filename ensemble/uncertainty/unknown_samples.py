"""Distances from new samples to the training samples, in a member's feature space.

A distance counts relative to that between the nearest training samples and their own neighbors. The samples
of a rare or variable class lie far apart, so one threshold on plain distances would flag most of them.
"""

from functools import cached_property

import numpy as np

from ensemble.arrays import Floats, Ints, slice_blocks

FLAGGED_FRACTION = 0.05
NEIGHBOR_COUNT = 3
_MAX_QUERY_COUNT = 1000  # This many training samples are sufficient for one quantile.
_MIN_LOCAL_DISTANCE = (
    0.5  # Relative to the median, so that a cluster of duplicates does not flag its surroundings.
)


class ReferenceSet:
    """Out-of-fold embeddings (samples, dimensions), with each sample's row in the run and its unit."""

    def __init__(self, embeddings: Floats, rows: Ints, units: Ints) -> None:
        embeddings = embeddings.astype(np.float32)
        deviations = embeddings.std(axis=0)
        self._mean = embeddings.mean(axis=0)
        # The lower bound stops a feature that is almost constant from scaling to huge values.
        self._scale = deviations + 0.1 * deviations.mean() + 1e-6
        self._points = (embeddings - self._mean) / self._scale
        self._squared_norms = np.square(self._points).sum(axis=1)
        self._rows = rows
        # If one unit is almost the whole set, only the sample itself can be excluded.
        has_other_units = len(units) - np.bincount(units).max() >= NEIGHBOR_COUNT
        self._units = units if has_other_units else np.arange(len(units))
        self._own_distances = np.full(len(units), np.nan)  # Filled on demand.

    def find_neighbors(self, embeddings: Floats) -> tuple[Floats, Floats, Ints]:
        """Return the ratios (samples,) to the local distance, and the distances and rows of the neighbors.

        Those are (samples, neighbors), and the distances are relative to the median in the training data.
        """
        distances, indices = self._search((embeddings - self._mean) / self._scale)
        return (
            self._compute_ratios(distances, indices),
            distances / self._median_distance,
            self._rows[indices],
        )

    @cached_property
    def own_ratios(self) -> Floats:
        """Return the ratios of training samples, as if they were new: without their unit."""
        return self._compute_ratios(*self._own_neighbors)

    @cached_property
    def _own_neighbors(self) -> tuple[Floats, Ints]:
        return self._search_own(np.arange(0, len(self._points), -(-len(self._points) // _MAX_QUERY_COUNT)))

    @cached_property
    def _median_distance(self) -> float:
        return max(float(np.median(self._own_neighbors[0].mean(axis=1))), 1e-6)

    def _compute_ratios(self, distances: Floats, indices: Ints) -> Floats:
        min_distance = _MIN_LOCAL_DISTANCE * self._median_distance
        if len(missing := np.unique(indices[np.isnan(self._own_distances[indices])])):
            self._search_own(missing)
        ratios: Floats = distances.mean(axis=1) / self._own_distances[indices].mean(axis=1).clip(min_distance)
        return ratios

    def _search_own(self, indices: Ints) -> tuple[Floats, Ints]:
        """Return the neighbors of training samples in other units, and record their mean distance."""
        distances, neighbor_indices = self._search(self._points[indices], self._units[indices])
        self._own_distances[indices] = distances.mean(axis=1)
        return distances, neighbor_indices

    def _search(self, queries: Floats, query_units: Ints | None = None) -> tuple[Floats, Ints]:
        """Return the distances and indices of the nearest points that are outside each query's unit."""
        results = []
        for block in slice_blocks(len(queries), len(self._points), 2**20):
            squares = np.square(queries[block]).sum(axis=1, keepdims=True) + self._squared_norms
            squares -= 2 * queries[block] @ self._points.T
            if query_units is not None:
                squares[query_units[block, None] == self._units] = np.inf
            indices = squares.argpartition(range(NEIGHBOR_COUNT), axis=1)[:, :NEIGHBOR_COUNT]
            results.append((np.take_along_axis(squares, indices, axis=1).clip(min=0) ** 0.5, indices.copy()))
        distances, neighbor_indices = zip(*results, strict=True)
        return np.concatenate(distances), np.concatenate(neighbor_indices)


def score_unknown(references: list[ReferenceSet], embeddings: list[Floats]) -> tuple[Floats, Ints]:
    """Return the scores (samples,) and the rows of the nearest training samples (samples, neighbors).

    Each fold model has its own reference and embeddings. A score above 1 exceeds that of all but
    `FLAGGED_FRACTION` of the out-of-fold samples.
    """
    own_ratios = np.concatenate([reference.own_ratios for reference in references])
    threshold = max(float(np.quantile(own_ratios, 1 - FLAGGED_FRACTION, method="higher")), 1)
    ratios, distances, rows = zip(
        *map(ReferenceSet.find_neighbors, references, embeddings, strict=True), strict=True
    )
    order = np.hstack(distances).argsort(axis=1, kind="stable")[:, :NEIGHBOR_COUNT]
    return np.mean(ratios, axis=0) / threshold, np.take_along_axis(np.hstack(rows), order, axis=1)
