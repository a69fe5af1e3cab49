"""The input of a selection method, and the score of adding each member to those already chosen."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import override

import numpy as np

from ensemble.arrays import Floats, Ints, Mask, slice_blocks
from ensemble.scoring.metrics import CountMetric, LogLoss, Metric, QuadraticKappa
from ensemble.scoring.votes import ClassCounts, count_top_class, count_votes
from ensemble.selection.constraints import SelectionConstraints

MIN_POWER = 3
# From this class count on, reductions over classes are faster if the class axis is contiguous.
LARGE_CLASS_COUNT = 128
_TILE_SIZE = 2**18  # A member with more values is scored on a slice of the samples at a time.


@dataclass(frozen=True, eq=False)
class SelectionData:
    """The probabilities and labels that a selection method may use."""

    probabilities: Floats  # (members, classes, samples), after temperature scaling
    labels: Ints
    metric: Metric
    scored: Mask

    def score_additions(
        self, total: Floats | None = None, chosen_count: int = 0, power: int | None = None
    ) -> Floats:
        """Return the score of the chosen members plus each member: (members,). Higher is better.

        total: (classes, samples), the sum of the probabilities of `chosen_count` members.
        """
        if isinstance(self.metric, LogLoss):  # Reads one probability a sample.
            label_probabilities = self._label_probabilities
            if total is not None:
                label_probabilities = (
                    label_probabilities + total[self.labels, np.arange(len(self.labels))]
                ) / (chosen_count + 1)
            return -self.metric.score_reweighted(label_probabilities, self.labels, np.ones(len(self.labels)))
        if isinstance(self.metric, QuadraticKappa):
            return self.metric.score_many(self._add_to_members(total), self.labels, power=power)
        if not isinstance(self.metric, CountMetric):
            return self.metric.score_many(self._add_to_members(total), self.labels, self.scored)
        parts = []
        for part in slice_blocks(len(self.labels), len(self.scored), _TILE_SIZE):
            offset = None if total is None else total[:, part]
            if power and offset is not None:
                # A smaller value is negligible, and its power would be subnormal, which is slow.
                offset = np.maximum(offset, offset.max(axis=0) * 10 ** (-24 / power))
            parts.append(count_votes(self._add_to_members(offset, part), self.labels[part], power))
        counts = ClassCounts(*(np.sum(values, axis=0) for values in zip(*parts, strict=True)))
        return self.metric.score_counts(counts, self.scored)

    def add_members(self, total: Floats | None, chosen: list[int]) -> Floats:
        """Return `total` with the probabilities of `chosen` added in place. None is a sum of no members."""
        total = np.zeros_like(self.probabilities[0]) if total is None else total
        for index in chosen:
            total += self.probabilities[index]
        return total

    @cached_property
    def member_scores(self) -> Floats:
        """Return the signed score of each member alone."""
        return self.score_additions()

    @cached_property
    def ranking(self) -> list[int]:
        """Return member indices from best to worst. The smooth metric breaks ties."""
        order = np.lexsort([-self.score_additions(power=MIN_POWER), -self.member_scores])
        return [int(member) for member in order]

    @cached_property
    def correct(self) -> Mask:
        return np.concatenate([count_top_class(block, self.labels)[0] for block in self._blocks])

    @cached_property
    def _label_probabilities(self) -> Floats:
        return np.ascontiguousarray(self.probabilities[:, self.labels, np.arange(len(self.labels))])

    @cached_property
    def _blocks(self) -> list[Floats]:
        blocks = slice_blocks(len(self.probabilities), self.probabilities[0].size)
        return [self.probabilities[block] for block in blocks]

    def _add_to_members(self, offset: Floats | None, samples: slice = slice(None)) -> Iterator[Floats]:
        for block in self._blocks:
            yield block[..., samples] if offset is None else block[..., samples] + offset

    def rank_additions(
        self, scores: Floats, chosen: list[int], constraints: SelectionConstraints
    ) -> list[int]:
        """Return the members that `constraints` allows as the next addition, highest score first."""
        allowed = constraints.filter_allowed(chosen, self.ranking)
        return [allowed[index] for index in np.argsort(-scores[allowed], kind="stable")]


@dataclass(frozen=True, eq=False)
class _PrunedSelectionData(SelectionData):
    """Selection data whose `probabilities` has only the classes in `class_indices`, which vary by sample."""

    class_indices: Ints  # (samples, kept classes)

    @override
    def score_additions(
        self, total: Floats | None = None, chosen_count: int = 0, power: int | None = None
    ) -> Floats:
        samples = np.arange(len(self.labels))
        predicted = (
            self.class_indices[samples, fused.argmax(axis=0)].astype(float)
            for block in self._add_to_members(total)
            for fused in block
        )
        return np.array(
            [self.metric.score_outcomes(outcomes, self.labels, self.scored) for outcomes in predicted]
        )


def prune_classes(data: SelectionData) -> SelectionData:
    """Return data with fewer classes if that is faster, and the same `score_additions` without `power`.

    A class is never predicted if its maximum probability over the members is below another's minimum.
    """
    class_count = len(data.scored)
    if class_count < LARGE_CLASS_COUNT or data.metric.uses_probabilities:
        return data
    probabilities = data.probabilities.mT
    parts = slice_blocks(len(data.labels), class_count)
    is_dominated = np.empty(probabilities.shape[1:], bool)
    for part in parts:
        tile = probabilities[:, part]
        is_dominated[part] = tile.max(axis=0) < tile.min(axis=0).max(axis=1, keepdims=True)
    kept_count = class_count - np.count_nonzero(is_dominated, axis=1).min()
    if kept_count > class_count // 4:
        return data
    indices = np.empty((len(is_dominated), kept_count), np.intp)
    for part in parts:  # A stable sort keeps the order of tied classes.
        indices[part] = is_dominated[part].argsort(axis=1, kind="stable")[:, :kept_count]
    kept = np.take_along_axis(probabilities, indices[None], axis=2)
    return _PrunedSelectionData(kept.mT, data.labels, data.metric, data.scored, indices)
