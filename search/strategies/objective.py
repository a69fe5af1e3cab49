"""The objective of the adaptive search: how much a candidate improves the current ensemble."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from ensemble.arrays import Floats
from ensemble.config import Selection
from ensemble.pool.pool import Pool
from ensemble.scoring.fusion import fuse_logits
from ensemble.scoring.metrics import METRICS
from ensemble.selection.selector import select_members
from search.storage.run_directory import RunDirectory
from tasks.recipe import Candidate

MIXTURE_WEIGHTS = 0.15, 0.3, 0.5, 0.75, 1.0


class ScreeningObjective:
    """Evaluates candidates on the run's first fold, the screening fold."""

    def __init__(self, run_directory: RunDirectory, selection: Selection) -> None:
        self.fold = run_directory.record.folds[0]
        self.labels = run_directory.split.labels[run_directory.split.folds == self.fold]
        self.read_logits = cache(lambda candidate: run_directory.read_logits(candidate, self.fold))
        self._run_directory = run_directory
        self._selection = selection

    def is_screened(self, candidate: Candidate) -> bool:
        return self.fold not in self._run_directory.list_missing_folds(candidate)

    def compute_gain(self, candidate: Candidate, pool_candidates: Sequence[Candidate]) -> float:
        """Return the gain of `candidate` over the ensemble of the other screened `pool_candidates`."""
        others = [other for other in pool_candidates if other != candidate and self.is_screened(other)]
        candidate_logits = self.read_logits(candidate)
        logits: Floats = np.concatenate([candidate_logits[:0], *map(self.read_logits, others)])
        members = tuple(member for other in others for member in other.members.values())
        pool = Pool(members, ("",) * len(self.labels), self._run_directory.class_names, self.labels, logits)
        return compute_marginal_gain(pool, candidate_logits, self._selection)


def compute_marginal_gain(pool: Pool, logits: Floats, selection: Selection) -> float:
    """Return the relative reduction of the ensemble's error when a candidate is mixed in; negative if none.

    logits: (heads, samples, classes), on the rows of `pool`. The error is the Brier score, because a count
    of errors on one fold is mostly noise. Rare classes have larger weights.
    """
    candidate_pool = replace(pool, members=tuple(map(str, range(len(logits)))), logits=logits)
    class_sizes = np.bincount(pool.labels)[pool.labels]
    weights = class_sizes ** (0.0 if METRICS[selection.metric].weights_samples_equally else -0.5)
    rows = np.arange(len(pool.labels))

    def compute_error(probabilities: Floats) -> float:
        brier = np.square(probabilities).sum(1) - 2 * probabilities[rows, pool.labels] + 1
        return float(np.average(brier, weights=weights)) + 1e-3

    added = _predict_ensemble(candidate_pool, selection)
    current = _predict_ensemble(pool, selection) if pool.members else np.full_like(added, 1 / added.shape[1])
    best_error = min(compute_error((1 - weight) * current + weight * added) for weight in MIXTURE_WEIGHTS)
    return 1 - best_error / compute_error(current)


def _predict_ensemble(pool: Pool, selection: Selection) -> Floats:
    members = select_members(pool, selection.remove_latency_limit())
    return fuse_logits(members, pool.get_member_logits(member.name for member in members))
