"""Finding images that are copies of each other up to compression, size, exposure, orientation or a crop."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from tasks.data.folds import Indices
from tasks.formats.pixels import Pixels

type Descriptors = NDArray[np.float32]  # (samples, frequencies, frequencies), of unit norm

FREQUENCY_COUNT = 12  # Higher frequencies separate unrelated images better, but do not survive a crop.
# Two images are copies if their distance is below this fraction of the distance from each of them to its
# neighbor of the given rank. An absolute threshold fails: unrelated cells are closer than copies of a photo.
_MAX_DISTANCE_RATIO = 0.35
# A false match only costs a fold some freedom. Where it would drop or refuse a sample, this ratio applies.
STRICT_DISTANCE_RATIO = 0.15
_NEIGHBOR_RANK = 16
_MIN_DISTANCE = 1e-4  # Smaller distances are rounding errors.
_MAX_BLOCK_SIZE = 3072  # All pairs of a block are compared.
_PARTITION_COUNT = 4


def compute_descriptors(thumbnails: Pixels) -> Descriptors:
    """Return the descriptors of thumbnails: (samples, frames, size, size), rounded as they are stored."""
    chunks = np.array_split(thumbnails, 1 + len(thumbnails) // _MAX_BLOCK_SIZE)
    return np.concatenate(list(map(_compute_coefficients, chunks))).astype(np.float16).astype(np.float32)


def find_near_copies(descriptors: Descriptors) -> Indices:
    """Return a set index for each sample. Near copies share one."""
    first, second = find_copy_pairs(descriptors).T
    graph = coo_array((np.ones(len(first)), (first, second)), shape=(len(descriptors), len(descriptors)))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)


def find_copy_pairs(descriptors: Descriptors, max_ratio: float = _MAX_DISTANCE_RATIO) -> Indices:
    """Return the index pairs of near copies, each in both orders: (pairs, 2).

    A blank image has no near copies. The time is linear in the number of samples, up to a logarithm.
    """
    indices = np.flatnonzero(descriptors.any(axis=(1, 2)))
    if len(indices) <= _NEIGHBOR_RANK:
        return np.empty((0, 2), np.int64)
    whitened = whiten_descriptors(descriptors[indices])
    return indices[
        np.concatenate(
            [block[_find_close_pairs(whitened[block], max_ratio)] for block in _iter_blocks(whitened)]
        )
    ]


def _compute_coefficients(thumbnails: Pixels) -> Descriptors:
    """Return the low frequencies of the cosine transform of each mean frame, or zeros if it is constant."""
    size = thumbnails.shape[-1]
    basis = np.cos(np.pi / size * np.outer(np.arange(FREQUENCY_COUNT), np.arange(size) + 0.5))
    images = thumbnails.mean(axis=1, dtype=np.float64)
    images -= images.min(axis=(1, 2), keepdims=True)
    coefficients = basis @ images @ basis.T
    coefficients[:, 0, 0] = 0
    return _normalize_descriptors(coefficients)


def whiten_descriptors(coefficients: Descriptors) -> Descriptors:
    """Return descriptors without the structure that all images share. All orientations are treated alike."""
    centered = coefficients - np.mean(list(_iter_orientations(coefficients.mean(axis=0))), axis=0)
    variance = np.square(centered).mean(axis=0)
    return _normalize_descriptors(centered / np.sqrt(variance + variance.T + _MIN_DISTANCE**2))


def _normalize_descriptors(values: NDArray[np.floating]) -> Descriptors:
    norms = np.linalg.norm(values, axis=(1, 2), keepdims=True)
    return np.asarray(values / np.where(norms > 0, norms, 1), np.float32)


def _iter_orientations(coefficients: Descriptors) -> Iterator[Descriptors]:
    """Yield the coefficients of the eight flips and quarter turns. A flip negates the odd frequencies."""
    signs = np.resize(np.array([1, -1], np.float32), FREQUENCY_COUNT)
    for values in (coefficients, coefficients.mT):
        for flipped in (values, values * signs):
            yield flipped
            yield flipped * signs[:, None]


def _iter_blocks(descriptors: Descriptors) -> Iterator[Indices]:
    """Yield blocks of indices, so that two copies very probably share at least one block.

    The blocks are the leaves of random projection trees, on keys that do not depend on the orientation.
    """
    keys = (np.abs(descriptors) + np.abs(descriptors.mT)).reshape(len(descriptors), -1)
    rng = np.random.default_rng(0)
    pending = [np.arange(len(keys))] * (1 if len(keys) <= _MAX_BLOCK_SIZE else _PARTITION_COUNT)
    while pending:
        block = pending.pop()
        if len(block) <= _MAX_BLOCK_SIZE:
            yield block
        else:
            direction = np.subtract(*keys[rng.choice(block, 2, replace=False)])
            pending += np.array_split(block[(keys[block] @ direction).argsort(kind="stable")], 2)


def _find_close_pairs(descriptors: Descriptors, max_ratio: float) -> Indices:
    """Return the index pairs of near copies: (pairs, 2)."""
    vectors = descriptors.reshape(len(descriptors), -1)
    similarity = np.full((len(vectors), len(vectors)), -1, np.float32)
    for oriented in _iter_orientations(descriptors):
        np.maximum(similarity, vectors @ oriented.reshape(vectors.shape).T, out=similarity)
    distances = np.maximum(1 - similarity, _MIN_DISTANCE)
    thresholds = max_ratio * np.partition(distances, _NEIGHBOR_RANK)[:, _NEIGHBOR_RANK]
    return np.argwhere((distances < thresholds) & (distances < thresholds[:, None]))
