"""The selection methods. Each returns member indices; a repeated index increases that member's weight."""

import math
from collections.abc import Callable

import numpy as np

from ensemble.config import Method
from ensemble.scoring.calibration import fit_calibration, subsample_rows
from ensemble.scoring.diversity import compute_q_matrix
from ensemble.selection.constraints import SelectionConstraints
from ensemble.selection.selection_data import MIN_POWER, SelectionData, prune_classes

_INITIAL_MEMBER_COUNT = 3
_DIVERSE_ROUNDS = 6
_ADDITIONS_PER_ROUND = 3
_Q_PENALTY = 0.2  # Relative to the best member's error, at a weight of 1 for the added member.
_CALIBRATION_MEMBER_COUNT = 8
_POWER_FACTOR = 2.5
_MAX_POWER = 16
_GREEDY_ROUNDS = 25


def select_diverse(data: SelectionData, constraints: SelectionConstraints) -> list[int]:
    """Return the top members plus several a round, ranked by the smooth metric minus a penalty on Q.

    The smooth metric takes its counts from the fused probabilities raised to a power, so that one sample that
    crosses a boundary cannot decide the selection. Several additions a round spread the weight over members
    with similar scores, whose order is mostly noise. The penalty is a member's mean Q with the chosen ones,
    scaled like the gain of an addition: with the remaining error and the weight that the member would get.
    """
    ranking = constraints.filter_allowed([], data.ranking)
    # Use at most half of each limit, so that near duplicates of the best member cannot exhaust it. In a small
    # pool, start from the better half only.
    chosen = constraints.halve_limits().add_while_allowed(
        ranking[1 : min(_INITIAL_MEMBER_COUNT, math.ceil(len(ranking) / 2))], ranking[:1]
    )
    power = _choose_power(data, ranking)
    q = compute_q_matrix(data.correct)
    best_error = data.metric.signed_optimum - data.member_scores[ranking[0]]
    total = data.add_members(None, chosen)
    for _ in range(_DIVERSE_ROUNDS):
        smooth_scores = data.score_additions(total, len(chosen), power)
        penalty = _Q_PENALTY * best_error / (len(chosen) + 1)
        added: list[int] = []
        for _ in range(_ADDITIONS_PER_ROUND):
            members = chosen + added
            scores = smooth_scores - penalty * q[:, members].mean(axis=1)
            ranked = data.rank_additions(scores, members, constraints)
            if not added:
                added.append(ranked[0])
                continue
            # Repeat the round's best member if the next one scores below the mean of the chosen ones.
            following = next((member for member in ranked if member not in added), added[0])
            added.append(following if scores[following] >= scores[chosen].mean() else added[0])
        chosen += added
        total = data.add_members(total, added)
    return chosen


def _choose_power(data: SelectionData, ranking: list[int]) -> int:
    """Return the power of the smooth metric, which grows with the underconfidence of the members' average.

    A fixed power would favour the most confident member.
    """
    rows = subsample_rows(len(data.labels))
    average = data.probabilities[ranking[:_CALIBRATION_MEMBER_COUNT], :, rows].mean(axis=0)
    calibration = fit_calibration(average.T, data.labels[rows])
    max_safe_power = int(30 / math.log10(len(average)))  # Keeps (1 / classes) ** power from underflowing.
    return min(max(round(_POWER_FACTOR * calibration), MIN_POWER), _MAX_POWER, max_safe_power)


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
