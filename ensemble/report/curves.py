"""Scores of single members and of partial ensembles, computed on the selection samples."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from ensemble.arrays import Floats, Ints, slice_blocks
from ensemble.artifacts.schema import Ensemble, Member
from ensemble.pool.pool import Pool
from ensemble.scoring.calibration import fit_calibration, fit_temperatures
from ensemble.scoring.fusion import apply_calibration, softmax
from ensemble.scoring.metrics import METRICS, get_metric
from ensemble.selection.evaluation import predict_rows
from ensemble.selection.selector import select_members

_MAX_LOGITS = 5_000_000
_MIN_SAMPLES = 2000
_MAX_SIZE_POINTS = 24
_MAX_TIME_POINTS = 10


def predict_out_of_fold(pool: Pool, members: Sequence[Member], calibration: float = 1.0) -> Floats:
    """Return the fused probabilities: (samples, classes)."""
    return predict_rows(pool, members, np.arange(len(pool.samples)), calibration)


def subsample_pool(pool: Pool) -> Pool:
    """Return every n-th sample of each class of a large pool, to limit the report's run time."""
    step = min(-(-pool.logits.size // _MAX_LOGITS), len(pool.samples) // _MIN_SAMPLES)
    return pool if step < 2 else pool.take_subset(rows=pool.labels.argsort(kind="stable")[::step])


def score_members(pool: Pool, ensemble: Ensemble) -> Floats:
    """Return the individual score of each member of the pool: (members,)."""

    def scale_block(block: slice) -> Floats:
        logits = np.ascontiguousarray(pool.logits[block].mT)
        if not METRICS[ensemble.metric].uses_probabilities:
            return logits
        return softmax(logits / fit_temperatures(logits, pool.labels)[:, None, None])

    blocks = map(scale_block, slice_blocks(len(pool.members), pool.logits[0].size))
    return get_metric(ensemble, pool.classes).score_many(
        blocks, pool.labels, pool.get_scored_mask(ensemble.unscored)
    )


def compute_size_curve(pool: Pool, ensemble: Ensemble) -> tuple[Ints, Floats]:
    """Return ensemble sizes and, for each size n, the score of the n highest-weighted members."""
    sizes = _get_geometric_steps(len(ensemble.members), _MAX_SIZE_POINTS)

    def iter_partial_sums() -> Iterator[Floats]:
        total: Floats = np.zeros(pool.logits.shape[1:], order="F")
        for start, stop in pairwise([0, *sizes]):
            added = ensemble.members[start:stop]
            total = total + predict_out_of_fold(pool, added) * sum(member.weight for member in added)
            yield total

    return sizes, _score_fused(pool, ensemble, iter_partial_sums())


def compute_time_curve(pool: Pool, ensemble: Ensemble, seconds: Floats) -> tuple[Floats, Floats]:
    """Return times and, for each, the score of a selection among the members completed by then.

    seconds: (members,) completion times.
    """
    times = np.unique(seconds)
    point_count = _MAX_TIME_POINTS * _MAX_LOGITS // pool.logits.size  # Each point runs a selection.
    times = times[_get_geometric_steps(len(times), min(max(point_count, 3), _MAX_TIME_POINTS)) - 1]
    selection = ensemble.selection.model_copy(update={"max_ms": None, "max_members": len(ensemble.members)})
    earlier_selections = [
        select_members(pool.take_subset(np.flatnonzero(seconds <= time)), selection) for time in times[:-1]
    ]
    fused = (predict_out_of_fold(pool, members) for members in [*earlier_selections, ensemble.members])
    return times, _score_fused(pool, ensemble, fused)


def compute_best_score_curve(ensemble: Ensemble, scores: Floats, seconds: Floats, times: Floats) -> Floats:
    """Return the best score of a member completed by each of `times`. scores, seconds: (members,)."""
    best = np.max if METRICS[ensemble.metric].sign > 0 else np.min
    return np.array([best(scores[seconds <= time]) for time in times])


def _get_geometric_steps(stop: int, max_count: int) -> Ints:
    """Return at most `max_count` geometrically spaced integers from 1 to `stop`."""
    steps = np.arange(1, stop + 1) if stop <= max_count else np.geomspace(1, stop, max_count).round()
    return np.unique(steps.astype(int))


def _score_fused(pool: Pool, ensemble: Ensemble, fused: Iterable[Floats]) -> Floats:
    """Return the score of each (samples, classes) array in `fused`, which need not be normalized."""
    if METRICS[ensemble.metric].uses_probabilities:
        fused = (apply_calibration(scores, fit_calibration(scores, pool.labels)) for scores in fused)
    blocks = (np.ascontiguousarray(scores.T)[None] for scores in fused)
    return get_metric(ensemble, pool.classes).score_many(
        blocks, pool.labels, pool.get_scored_mask(ensemble.unscored)
    )
