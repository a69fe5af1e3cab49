"""Distances from new samples to the training samples, in a member's feature space."""

from functools import cached_property

import numpy as np

from ensemble.arrays import Floats, Ints, slice_blocks

FLAGGED_FRACTION = 0.05
NEIGHBOR_COUNT = 3
_MAX_QUERY_COUNT = 2000  # This many training samples are sufficient for one quantile.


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
        self._units = units

    def find_neighbors(self, embeddings: Floats) -> tuple[Floats, Ints]:
        """Return the distances and the rows of the nearest training samples: each (samples, neighbors)."""
        distances, indices = self._search((embeddings - self._mean) / self._scale)
        return distances, self._rows[indices]

    @cached_property
    def own_distances(self) -> Floats:
        """Return the mean neighbor distance of training samples, as if they were new: without their unit."""
        indices = np.arange(len(self._points))
        queries = indices[:: -(-len(indices) // _MAX_QUERY_COUNT)]
        # If one unit is almost the whole set, only the sample itself can be excluded.
        has_other_units = len(indices) - np.bincount(self._units).max() >= NEIGHBOR_COUNT
        units = self._units if has_other_units else indices
        distances: Floats = self._search(self._points[queries], (units[queries], units))[0].mean(axis=1)
        return distances

    def _search(self, queries: Floats, units: tuple[Ints, Ints] | None = None) -> tuple[Floats, Ints]:
        """`units` holds the units of the queries and of the points. Pairs of one unit are skipped."""
        results = []
        for block in slice_blocks(len(queries), len(self._points)):
            squares = np.square(queries[block]).sum(axis=1, keepdims=True) + self._squared_norms
            squares -= 2 * queries[block] @ self._points.T
            if units:
                squares[units[0][block, None] == units[1]] = np.inf
            indices = squares.argpartition(range(NEIGHBOR_COUNT), axis=1)[:, :NEIGHBOR_COUNT]
            results.append((np.take_along_axis(squares, indices, axis=1).clip(min=0) ** 0.5, indices.copy()))
        distances, neighbor_indices = zip(*results, strict=True)
        return np.concatenate(distances), np.concatenate(neighbor_indices)


def score_novelty(references: list[ReferenceSet], embeddings: list[Floats]) -> tuple[Floats, Ints]:
    """Return the scores (samples,) and the rows of the nearest training samples (samples, neighbors).

    Each fold model has its own reference and embeddings. A score above 1 exceeds the distance of all but
    `FLAGGED_FRACTION` of the out-of-fold samples.
    """
    medians = [max(float(np.median(reference.own_distances)), 1e-6) for reference in references]
    own_scores = [
        reference.own_distances / median for reference, median in zip(references, medians, strict=True)
    ]
    threshold = max(float(np.quantile(np.concatenate(own_scores), 1 - FLAGGED_FRACTION, method="higher")), 1)
    distances = []
    rows = []
    for reference, values, median in zip(references, embeddings, medians, strict=True):
        fold_distances, fold_rows = reference.find_neighbors(values)
        distances.append(fold_distances / median)
        rows.append(fold_rows)
    order = np.hstack(distances).argsort(axis=1, kind="stable")[:, :NEIGHBOR_COUNT]
    return np.mean(distances, axis=(0, 2)) / threshold, np.take_along_axis(np.hstack(rows), order, axis=1)
