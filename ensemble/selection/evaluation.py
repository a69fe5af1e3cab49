"""Evaluation of weighted members on rows of a pool, in blocks, because all rows can take gigabytes."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from ensemble.arrays import Floats, Ints, slice_blocks
from ensemble.artifacts.schema import Member
from ensemble.pool.pool import Pool
from ensemble.scoring.calibration import fit_calibration, subsample_rows
from ensemble.scoring.fusion import fuse_probabilities, scale_logits
from ensemble.scoring.metrics import Metric

type CalibratedMembers = tuple[Sequence[Member], float]  # Members and their calibration exponent.

_CACHED_MEMBER_COUNT = 32


def predict_rows(pool: Pool, members: Sequence[Member], rows: Ints, calibration: float = 1.0) -> Floats:
    """Return the fused probabilities: (rows, classes)."""
    blocks = slice_blocks(len(rows), len(pool.classes))
    return np.concatenate(
        [next(_fuse_ensembles(pool, [(members, calibration)], rows[block])) for block in blocks]
    )


def predict_outcomes(
    pool: Pool, ensembles: Sequence[CalibratedMembers], rows: Ints, metric: Metric
) -> Floats:
    """Return `extract_outcomes` of each ensemble's fused probabilities: (ensembles, rows, ...)."""
    blocks = (rows[block] for block in slice_blocks(len(rows), len(pool.classes)))
    outcomes = [
        np.array(
            [
                metric.extract_outcomes(fused, pool.labels[block])
                for fused in _fuse_ensembles(pool, ensembles, block)
            ]
        )
        for block in blocks
    ]
    return np.concatenate(outcomes, axis=1)


def fit_fused_calibration(pool: Pool, members: Sequence[Member], rows: Ints) -> float:
    """Return the exponent that calibrates the fused probabilities of `rows`."""
    rows = rows[subsample_rows(len(rows))]
    return fit_calibration(predict_rows(pool, members, rows), pool.labels[rows])


def _fuse_ensembles(pool: Pool, ensembles: Sequence[CalibratedMembers], rows: Ints) -> Iterator[Floats]:
    """Yield the result of `fuse_logits` for each ensemble, with one softmax for each distinct member."""

    @lru_cache(_CACHED_MEMBER_COUNT)
    def scale_member(name: str, temperature: float) -> Floats:
        return scale_logits(pool.logits[pool.members.index(name)].take(rows, axis=0), temperature)

    for members, calibration in ensembles:
        probabilities = (scale_member(member.name, member.temperature) for member in members)
        yield fuse_probabilities(members, probabilities, calibration)
