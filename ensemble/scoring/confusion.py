"""Confusion matrices, their stored form, and the rates of each class."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ensemble.arrays import Floats, Ints
from ensemble.artifacts.schema import Confusion


class ClassRates(NamedTuple):
    """One-vs-rest rates. Each field is (classes,), and NaN where the rate is undefined."""

    precision: Floats
    recall: Floats
    f1: Floats
    specificity: Floats


def compute_confusion_matrix(predicted: Ints, labels: Ints, class_count: int) -> Ints:
    """Return the sample counts: (true class, predicted class)."""
    cells = np.ravel_multi_index((labels, predicted), (class_count, class_count))
    return np.bincount(cells, minlength=class_count**2).reshape(class_count, class_count)


def pack_confusion(predicted: Ints, labels: Ints, classes: Sequence[str]) -> Confusion:
    """Return the confusion matrix in the form that ensemble.json stores."""
    counts = compute_confusion_matrix(predicted, labels, len(classes))
    return tuple(
        (classes[row], classes[column], int(counts[row, column]))
        for row, column in np.argwhere(counts).tolist()
    )


def unpack_confusion(confusion: Confusion, classes: Sequence[str]) -> Ints:
    indices = {name: index for index, name in enumerate(classes)}
    counts = np.zeros((len(classes), len(classes)), np.int64)
    for label, prediction, count in confusion:
        counts[indices[label], indices[prediction]] = count
    return counts


def compute_class_rates(counts: Ints) -> ClassRates:
    """Return the rates of a confusion matrix: (true class, predicted class)."""
    true_positives = counts.diagonal()
    predicted = counts.sum(axis=0)
    support = counts.sum(axis=1)
    negatives = counts.sum() - support
    with np.errstate(invalid="ignore"):
        return ClassRates(
            precision=true_positives / predicted,
            recall=true_positives / support,
            f1=2 * true_positives / (predicted + support),
            specificity=(negatives - predicted + true_positives) / negatives,
        )
