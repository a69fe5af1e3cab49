"""Likely label errors: samples whose confident prediction differs from their label."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ensemble.arrays import Floats, Ints
from ensemble.pool.pool import Pool

MIN_CONFIDENCE = 0.8
GALLERY_SIZE = 24
EXPLAINED_ERROR_COUNT = 12  # The first of the gallery get a heat map.


class LabelError(NamedTuple):
    sample: str
    label: str
    prediction: str
    confidence: float
    label_probability: float


def rank_label_errors(probabilities: Floats, labels: Ints) -> Ints:
    """Return all row indices, by descending maximum probability of a class other than the label.

    probabilities: (samples, classes).
    """
    is_other_class = labels[:, None] != np.arange(probabilities.shape[1])
    return np.argsort(-probabilities.max(axis=1, where=is_other_class, initial=0), kind="stable")


def find_label_errors(pool: Pool, probabilities: Floats) -> list[LabelError]:
    """Return the misclassified samples with at least MIN_CONFIDENCE, by descending confidence."""
    predicted = probabilities.argmax(axis=1)
    confidence = probabilities.max(axis=1)
    rows = rank_label_errors(probabilities, pool.labels)
    return [
        LabelError(
            pool.samples[row],
            pool.classes[pool.labels[row]],
            pool.classes[predicted[row]],
            float(confidence[row]),
            float(probabilities[row, pool.labels[row]]),
        )
        for row in rows[((predicted != pool.labels) & (confidence >= MIN_CONFIDENCE))[rows]]
    ]


def name_samples(
    unit_errors: list[LabelError], sample_errors: list[LabelError], units: Mapping[str, str]
) -> list[LabelError]:
    """Return `unit_errors`, each under its sample that is first in `sample_errors`, which has a thumbnail."""
    samples = {unit: sample for sample, unit in units.items()}
    samples |= {units[error.sample]: error.sample for error in reversed(sample_errors)}
    return [error._replace(sample=samples[error.sample]) for error in unit_errors]
