"""The selection methods. Each returns member indices; a repeated index increases that member's weight."""

import math
from collections.abc import Callable

import numpy as np

from ensemble.config import Method
from ensemble.scoring.calibration import fit_calibration, subsample_rows
from ensemble.scoring.diversity import compute_q_matrix
from ensemble.selection.constraints import SelectionConstraints
from ensemble.selection.selection_data import MIN_POWER, SelectionData, prune_classes

_INITIAL_MEMBER_COUNT = 8
_DIVERSE_ROUNDS = 8
_Q_PENALTY = 0.01
_POWER_FACTOR = 2.5
_MAX_POWER = 16
_GREEDY_ROUNDS = 25


def select_diverse(data: SelectionData, constraints: SelectionConstraints) -> list[int]:
    """Return the top members plus two a round, ranked by the smooth metric minus a penalty on Q.

    Two members a round spread the weight over members with similar scores, whose order is mostly noise.
    """
    ranking = constraints.filter_allowed([], data.ranking)
    # Use at most half of each limit, so that near duplicates of the best member cannot exhaust it. In a small
    # pool, start from the better half only.
    chosen = constraints.halve_limits().add_while_allowed(
        ranking[1 : min(_INITIAL_MEMBER_COUNT, math.ceil(len(ranking) / 2))], ranking[:1]
    )
    # An average of disagreeing members is underconfident, so a fixed power would favour the most confident
    # member.
    rows = subsample_rows(len(data.labels))
    average = data.probabilities[ranking[:_INITIAL_MEMBER_COUNT], :, rows].mean(axis=0)
    calibration = fit_calibration(average.T, data.labels[rows])
    max_safe_power = int(30 / math.log10(len(average)))  # Keeps (1 / classes) ** power from underflowing.
    power = min(max(round(_POWER_FACTOR * calibration), MIN_POWER), _MAX_POWER, max_safe_power)
    q = compute_q_matrix(data.correct)
    total = data.add_members(None, chosen)
    for _ in range(_DIVERSE_ROUNDS):
        scores = data.score_additions(total, len(chosen), power) - _Q_PENALTY * q[:, chosen].mean(axis=1)
        best = data.rank_additions(scores, chosen, constraints)[0]
        alternatives = (
            member for member in data.rank_additions(scores, [*chosen, best], constraints) if member != best
        )
        # Add the second-best member only if it scores at least the mean of the chosen members.
        second = next(alternatives, best)
        chosen += [best, second if scores[second] >= scores[chosen].mean() else best]
        total = data.add_members(total, chosen[-2:])
    return chosen


def select_greedy(data: SelectionData, constraints: SelectionConstraints) -> list[int]:
    """Return a forward selection with replacement on the exact metric, truncated at its best round."""
    chosen: list[int] = []
    round_scores = []
    total = None
    pruned = prune_classes(data)
    for _ in range(_GREEDY_ROUNDS):
        scores = pruned.score_additions(total, len(chosen))
        chosen.append(data.rank_additions(scores, chosen, constraints)[0])
        total = pruned.add_members(total, chosen[-1:])
        round_scores.append(scores[chosen[-1]])
    return chosen[: np.argmax(round_scores) + 1]


METHODS: dict[Method, Callable[[SelectionData, SelectionConstraints], list[int]]] = {
    "diverse": select_diverse,
    "best_single": lambda data, constraints: constraints.filter_allowed([], data.ranking)[:1],
    "average_all": lambda data, constraints: constraints.add_while_allowed(data.ranking),
    "top_5": lambda data, constraints: constraints.add_while_allowed(data.ranking)[:5],
    "greedy": select_greedy,
}
