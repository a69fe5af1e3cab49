"""The strategy of a search within a time budget. It owns the list of attempts."""

from collections import deque
from collections.abc import Collection
from functools import cache

from search.jobs import Outcome, Proposal
from search.storage.history import Attempt, History
from search.strategies.budget import Capacity
from search.strategies.objective import ScreeningObjective
from search.strategies.proposer import CandidateProposer
from tasks.recipe import Candidate

DEFAULT_FOLD_COUNT = 3
MIN_JOB_SECONDS = 3.0  # With less time left, probing another backbone would be wasted.
MIN_TUNING_SECONDS = 60.0  # Including the start of Ray.
MAX_CONSECUTIVE_FAILURES = 10
COST_PENALTY = 0.2  # A candidate that takes the whole budget breaks even at this relative error reduction.


class BudgetedSearch:
    def __init__(
        self,
        history: History,
        proposer: CandidateProposer,
        objective: ScreeningObjective,
        folds: tuple[int, ...],
        complete_candidates: Collection[Candidate],
    ) -> None:
        """Continue `history`, whose attempts `proposer` reads. The run has `complete_candidates`."""
        self._history = history
        self._proposer = proposer
        self._objective = objective
        self._folds = folds
        self._complete_candidates = list(complete_candidates)
        self._queue = deque(  # Attempts with trials to propose.
            attempt
            for attempt in history.attempts
            if attempt.is_live and attempt.candidate not in complete_candidates
        )
        for attempt in history.attempts:
            if attempt.state == "failed":  # The cause may be gone, so its portfolio entry is tried again.
                attempt.portfolio_id = None
        self._first_new_index = len(history.attempts)

    def ask(self, capacity: Capacity) -> Proposal | None:
        has_time = capacity.remaining_seconds > MIN_JOB_SECONDS
        if has_too_many_failures(self._history.attempts[self._first_new_index :]):
            return None
        while self._queue and (has_time or not self._complete_candidates):
            attempt = self._queue.popleft()
            if attempt.state == "screening" and self._objective.is_screened(attempt.candidate):
                self._evaluate_screened_attempt(attempt, capacity)
            if attempt.is_live and self._proposer.can_train(attempt.candidate):
                return self._create_proposal(attempt)
        new_attempt = self._propose_attempt(capacity) if has_time else None
        if not new_attempt and not self._history.attempts:
            new_attempt = self._proposer.propose_cheapest_attempt()
        if not new_attempt:
            return None
        self._history.attempts.append(new_attempt)
        return self._create_proposal(new_attempt)

    def tell(self, outcome: Outcome) -> None:
        attempt = self._history.find_attempt(outcome.candidate)
        assert attempt
        if outcome.error:
            attempt.state = "failed"
        elif attempt.state == "screening":
            attempt.trial_seconds = outcome.seconds
            self._queue.append(attempt)
        else:
            self._complete_candidates.append(outcome.candidate)
            if not attempt.is_adaptive:
                attempt.trial_seconds = outcome.seconds / len(self._folds)

    def _create_proposal(self, attempt: Attempt) -> Proposal:
        return Proposal(
            attempt.candidate, (self._objective.fold,) if attempt.state == "screening" else self._folds
        )

    def _propose_attempt(self, capacity: Capacity) -> Attempt | None:
        proposer = self._proposer
        if attempt := proposer.propose_frozen_attempt(capacity.can_fit):
            return attempt
        # The first fine-tuned candidate loads and times every backbone, which blocks the driver.
        min_seconds = MIN_TUNING_SECONDS
        if capacity.has_training_workers:
            min_seconds = min(min_seconds, capacity.total_seconds / capacity.slot_count / 4)
        has_tuned = any(not attempt.candidate.recipe.frozen for attempt in self._history.attempts)
        can_tune = (has_tuned and capacity.has_training_workers) or capacity.free_seconds >= min_seconds
        if can_tune and (attempt := proposer.propose_tuned_attempt(capacity.can_fit)):
            return attempt
        # Time that is too short for fine-tuning goes to frozen candidates.
        return proposer.propose_frozen_attempt(capacity.can_fit, 0.5) or proposer.propose_frozen_attempt(
            capacity.can_fit, 1
        )

    def _evaluate_screened_attempt(self, screened: Attempt, capacity: Capacity) -> None:
        """Accept or prune `screened`, and tell the sampler the value of every attempt that lacks one."""
        attempts = self._history.attempts
        accepted = [attempt.candidate for attempt in attempts if attempt.state == "accepted"]
        pool = list(dict.fromkeys([*self._complete_candidates, *accepted]))
        compute_gain = cache(lambda candidate: self._objective.compute_gain(candidate, pool))
        for attempt in attempts:
            candidate = attempt.candidate
            if (
                attempt.value is None
                and not candidate.recipe.frozen
                and self._objective.is_screened(candidate)
            ):
                cost = attempt.trial_seconds * len(self._folds) / capacity.total_seconds
                value = compute_gain(candidate) - COST_PENALTY * cost
                self._proposer.sampler.tell(attempt.parameters, value)
                attempt.value = value
        screened.state = "accepted" if compute_gain(screened.candidate) > 0 else "pruned"


def has_too_many_failures(attempts: list[Attempt]) -> bool:
    """Return whether enough of the finished `attempts` have failed in a row to end the search."""
    states = "".join(
        "F" if attempt.state == "failed" else "."
        for attempt in attempts
        if attempt.completed_at is not None or not attempt.is_live
    )
    return "F" * MAX_CONSECUTIVE_FAILURES in states
