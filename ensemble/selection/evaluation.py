"""Evaluation of weighted members on rows of a pool, in blocks, because all rows can take gigabytes."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ensemble.arrays import Floats, Ints, slice_blocks
from ensemble.artifacts.schema import Member
from ensemble.config import Selection
from ensemble.pool.pool import Pool
from ensemble.scoring.calibration import fit_calibration, subsample_rows
from ensemble.scoring.fusion import fuse_probabilities, scale_logits
from ensemble.scoring.metrics import Metric
from ensemble.scoring.thresholds import Threshold, fit_lower_bound

_CACHED_MEMBER_COUNT = 32


class Predictor(NamedTuple):
    members: Sequence[Member]
    calibration: float = 1.0
    threshold: Threshold | None = None


def predict_rows(pool: Pool, members: Sequence[Member], rows: Ints, calibration: float = 1.0) -> Floats:
    """Return the fused probabilities: (rows, classes)."""
    blocks = slice_blocks(len(rows), len(pool.classes))
    return np.concatenate(
        [next(_fuse_ensembles(pool, [Predictor(members, calibration)], rows[block])) for block in blocks]
    )


def predict_outcomes(pool: Pool, ensembles: Sequence[Predictor], rows: Ints, metric: Metric) -> Floats:
    """Return `extract_outcomes` of each ensemble's fused probabilities: (ensembles, rows, ...)."""
    blocks = (rows[block] for block in slice_blocks(len(rows), len(pool.classes)))
    outcomes = [
        np.array(
            [
                metric.extract_outcomes(fused, pool.labels[block], ensemble.threshold)
                for ensemble, fused in zip(ensembles, _fuse_ensembles(pool, ensembles, block), strict=True)
            ]
        )
        for block in blocks
    ]
    return np.concatenate(outcomes, axis=1)


def fit_fused_calibration(pool: Pool, members: Sequence[Member], rows: Ints) -> float:
    """Return the exponent that calibrates the fused probabilities of `rows`."""
    rows = rows[subsample_rows(len(rows))]
    return fit_calibration(predict_rows(pool, members, rows), pool.labels[rows])


def fit_threshold(pool: Pool, predictor: Predictor, rows: Ints, selection: Selection) -> Predictor:
    """Return `predictor` with the threshold that meets the target of `selection` on `rows`, if it has one."""
    rate = selection.sensitivity or selection.specificity
    if rate is None or selection.positive is None:
        return predictor
    index = pool.classes.index(selection.positive)
    rows = rows[(pool.labels[rows] == index) == bool(selection.sensitivity)]
    if not len(rows):  # A split has held out the only group on this side.
        return predictor
    scores = predict_rows(pool, predictor.members, rows, predictor.calibration)[:, index]
    if selection.sensitivity:
        probability = fit_lower_bound(scores, rate)
    else:
        probability = float(np.nextafter(-fit_lower_bound(-scores, rate), 2))
    return predictor._replace(threshold=Threshold(index, probability))


def _fuse_ensembles(pool: Pool, ensembles: Sequence[Predictor], rows: Ints) -> Iterator[Floats]:
    """Yield the result of `fuse_logits` for each ensemble, with one softmax for each distinct member."""

    @lru_cache(_CACHED_MEMBER_COUNT)
    def scale_member(name: str, temperature: float) -> Floats:
        return scale_logits(pool.logits[pool.members.index(name)].take(rows, axis=0), temperature)

    for members, calibration, _ in ensembles:
        probabilities = (scale_member(member.name, member.temperature) for member in members)
        yield fuse_probabilities(members, probabilities, calibration)
