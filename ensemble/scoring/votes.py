"""Counts by class, from predicted classes or from probabilities.

Of tied classes, the one with the lowest index is predicted.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ensemble.arrays import Floats, Ints, Mask


class ClassCounts(NamedTuple):
    """Sample counts or weights. Each field is (sets, classes), and `support` may have one row for all."""

    true_positives: Floats
    predicted: Floats
    support: Floats


def count_predictions(predicted: Ints, labels: Ints, weights: Floats, class_count: int) -> ClassCounts:
    """Return the counts of predicted classes: (samples,) for each row of weights: (sets, samples)."""
    # Each predicted class has two bins: false positives and true positives.
    sums = sum_by_bin(weights, 2 * predicted + (predicted == labels), 2 * class_count)
    true_positives = sums[:, 1::2]
    return ClassCounts(
        true_positives, true_positives + sums[:, ::2], sum_by_bin(weights, labels, class_count)
    )


def count_votes(blocks: Iterable[Floats], labels: Ints, power: int | None = None) -> ClassCounts:
    """Return the counts of probabilities that are given in blocks of (sets, classes, samples).

    With `power`, each vote is split in proportion to the probabilities raised to it.
    """
    label_votes, totals = zip(
        *(
            _count_expected_votes(block, labels, power) if power else count_top_class(block, labels)
            for block in blocks
        ),
        strict=True,
    )
    predicted = np.concatenate(totals, dtype=float)
    class_count = predicted.shape[1]
    support = np.bincount(labels, minlength=class_count)[None].astype(float)
    return ClassCounts(sum_by_bin(np.concatenate(label_votes), labels, class_count), predicted, support)


def count_top_class(block: Floats, labels: Ints) -> tuple[Mask, Ints]:
    """Return which samples are correct: (sets, samples), and each class's votes: (sets, classes)."""
    if block.strides[1] == block.itemsize:  # argmax is fast only on a contiguous axis.
        predicted = block.argmax(axis=1)
        return predicted == labels, np.array(
            [np.bincount(row, minlength=block.shape[1]) for row in predicted]
        )
    votes = _mask_top_class(block)
    totals = np.bitwise_count(np.packbits(votes, axis=2)).sum(axis=2, dtype=np.uint32)
    return _take_labels(votes, labels), totals


def _mask_top_class(probabilities: Floats) -> Mask:
    """Return the one-hot argmax over the classes of (sets, classes, samples), without strided reads."""
    top: Mask = probabilities == probabilities.max(axis=1, keepdims=True)
    if np.count_nonzero(top) > top[:, 0].size:  # Keep only the first of tied classes.
        is_assigned = top[:, 0].copy()
        for index in range(1, top.shape[1]):
            top[:, index] &= ~is_assigned
            is_assigned |= top[:, index]
    return top


def _count_expected_votes(block: Floats, labels: Ints, power: int) -> tuple[Floats, Floats]:
    """Return `count_top_class` with each vote split in proportion to the probabilities raised to `power`."""
    votes = block
    for bit in f"{power:b}"[1:]:  # Square and multiply, which is many times faster than np.power.
        votes = np.square(votes, out=None if votes is block else votes)
        if bit == "1":
            votes *= block
    scale = 1 / votes.sum(axis=1)
    return _take_labels(votes, labels) * scale, (votes @ scale[..., None])[..., 0]


def _take_labels[T: np.generic](votes: NDArray[T], labels: Ints) -> NDArray[T]:
    """Return each sample's vote for its label: (sets, samples), of votes: (sets, classes, samples)."""
    samples = np.arange(len(labels))
    if not votes.flags.c_contiguous:
        return votes[:, labels, samples]
    return votes.reshape(len(votes), -1).take(labels * np.intp(len(labels)) + samples, axis=1)


def sum_by_bin(values: Floats | Mask, bins: Ints, bin_count: int) -> Floats:
    """Return the sums: (sets, bin_count) of values: (sets, samples), grouped by bins: (samples,)."""
    if (bins[1:] < bins[:-1]).any():
        return np.array([np.bincount(bins, row, bin_count) for row in values], float)
    sizes = np.bincount(bins, minlength=bin_count)
    used = np.flatnonzero(sizes)
    sums = np.zeros((len(values), bin_count))
    dtype = np.result_type(values, np.float32)
    sums[:, used] = np.add.reduceat(values, (sizes.cumsum() - sizes)[used], axis=1, dtype=dtype)
    return sums
