"""Finding the part of the sample ids that names a patient, a slide or the like."""

import re

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from tasks.data.checks import GROUP_PATTERNS, capture_names
from tasks.data.dataset import Dataset
from tasks.data.folds import Indices, encode_values
from tasks.discovery.sources import can_group_by, get_source_rank
from tasks.formats.pixels import Pixels

# In addition to the common patterns: a file name up to its last separator, and up to its n-th.
_PATTERNS = (
    *GROUP_PATTERNS,
    r"([^/]+)[-_ ][^/]*$",
    *(rf"((?:[^-_ /]+[-_ ]+){{{count}}})[^/]*$" for count in range(1, 6)),
)
# Fewer groups cannot be told apart from acquisition settings, nor fewer in a class from subclasses.
_MIN_GROUP_COUNT = 10
_MIN_GROUPS_PER_CLASS = 4
_MAX_QUERY_COUNT = 1000
# The pairs of similar samples that share a name must exceed chance by both margins.
_MIN_EXCESS_PER_QUERY = 0.1
_MIN_EXCESS_DEVIATIONS = 5


def find_group_pattern(dataset: Dataset, copy_sets: Indices) -> str | None:
    """Return a pattern that the pixels confirm, or one for a word and a number, such as patient07.

    If there are both, the one with fewer groups applies, since a patient can have several slides.
    """
    assert dataset.thumbnails is not None
    confirmed = _find_confirmed_pattern(
        dataset.ids, encode_values(dataset.labels), dataset.thumbnails, copy_sets
    )
    patterns = filter(None, [confirmed, _find_source_pattern(dataset)])
    return min(
        patterns, key=lambda pattern: len(set(capture_names(pattern, dataset.ids) or ())), default=None
    )


def _find_source_pattern(dataset: Dataset) -> str | None:
    ranks = {word: get_source_rank(word) or 0 for word in re.findall(r"([A-Za-z]+)[-_ ]?\d", dataset.ids[0])}
    for word in sorted(filter(ranks.get, ranks), key=ranks.__getitem__):
        names = capture_names(pattern := rf"([^/]*?{word}[-_ ]?\d+)", dataset.ids)
        if names and can_group_by(names, dataset.labels):
            return pattern
    return None


def _find_confirmed_pattern(
    ids: list[str], labels: Indices, thumbnails: Pixels, copy_sets: Indices
) -> str | None:
    """Return the pattern whose capture best explains which samples of a class look alike, if any does."""
    codes_by_pattern = {
        pattern: codes
        for pattern in _PATTERNS
        if (names := capture_names(pattern, ids))
        and _MIN_GROUP_COUNT <= (codes := encode_values(names)).max() + 1 < len(ids)
        and _count_groups_per_class(codes, labels) >= _MIN_GROUPS_PER_CLASS
    }
    if not codes_by_pattern:
        return None
    queries = np.random.default_rng(0).permutation(len(ids))[:_MAX_QUERY_COUNT]
    first, second = _find_similar_pairs(queries, labels, _compute_appearance(thumbnails), copy_sets).T
    class_sizes = np.bincount(labels)[labels[first]]
    excess_by_pattern = {}
    for pattern, codes in codes_by_pattern.items():
        expected = ((_count_group_members(codes, labels)[first] - 1) / (class_sizes - 1)).sum()
        excess = np.count_nonzero(codes[first] == codes[second]) - expected
        if excess >= max(
            _MIN_EXCESS_PER_QUERY * len(queries), _MIN_EXCESS_DEVIATIONS * (expected + 1) ** 0.5
        ):
            excess_by_pattern[pattern] = excess
    return max(excess_by_pattern, key=excess_by_pattern.__getitem__, default=None)


def _count_group_members(codes: Indices, labels: Indices) -> Indices:
    """Return, for each sample, the number of samples with its group and its class."""
    _, inverse, counts = np.unique(
        codes * (labels.max() + 1) + labels, return_inverse=True, return_counts=True
    )
    return counts[inverse]


def _count_groups_per_class(codes: Indices, labels: Indices) -> float:
    """Return the effective number of groups in the class of the median sample. Small groups count less."""
    effective_counts = np.bincount(labels) ** 2 / np.bincount(labels, _count_group_members(codes, labels))
    return float(np.median(effective_counts[labels]))


def _compute_appearance(thumbnails: Pixels) -> NDArray[np.float64]:
    """Return each frame's standardized mean, contrast and roughness: (samples, 3 × frames)."""
    statistics = []
    for chunk in np.array_split(thumbnails, 1 + len(thumbnails) // 256):
        values = chunk.astype(np.float32)
        statistics.append(
            np.hstack([values.mean((2, 3)), values.std((2, 3)), abs(np.diff(values)).mean((2, 3))])
        )
    appearance = np.concatenate(statistics, dtype=np.float64)
    deviations = appearance.std(axis=0)
    return np.asarray(appearance / np.where(deviations > 0, deviations, 1))


def _find_similar_pairs(
    queries: Indices, labels: Indices, appearance: NDArray[np.float64], copy_sets: Indices
) -> Indices:
    """Return (pairs, 2): each query with its nearest near copy, and its nearest other sample, in its class.

    Without the second kind of pair, copies would hide that samples also share a patient.
    """
    pairs = []
    for query in queries:
        others = np.flatnonzero(labels == labels[query])
        others = others[others != query]
        [distances] = cdist(appearance[[query]], appearance[others])
        is_copy = copy_sets[others] == copy_sets[query]
        pairs += [
            (query, others[mask][distances[mask].argmin()]) for mask in (is_copy, ~is_copy) if mask.any()
        ]
    return np.array(pairs, np.int64).reshape(-1, 2)
