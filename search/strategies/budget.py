"""When a command must stop, and whether one more candidate finishes before then."""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from search.clock import Clock
from search.jobs import FitHeadsJob
from search.strategies.cost_model import CostModel
from tasks.recipe import Candidate

RAY_START_SECONDS = 12.0  # Until a worker has imported PyTorch, on a laptop.
SHUTDOWN_SECONDS = 3.0  # To stop Ray and write the report.
MAX_OVERRUN = 0.05  # Of the budget. Jobs are planned without an overrun, but a late one may use this.
SAFETY_FACTOR = 0.98  # A plan fills this fraction of the remaining time, because a cancelled job is wasted.
FIRST_MEMBER_MARGIN = 1.15  # The first member is never cancelled, and its estimate is the least certain.


class Budget:
    """All times are seconds on `clock`. Without a limit, every candidate fits."""

    def __init__(
        self,
        clock: Clock,
        cost_model: CostModel,
        seconds: float | None = None,
        spent_seconds: float = 0,
        has_member: Callable[[], bool] | None = None,
    ) -> None:
        """With `has_member`, the deadline waits for a member, and leaves time to test and explain it."""
        self.clock = clock
        self.cost_model = cost_model
        self.total_seconds = seconds or math.inf
        self.available_seconds = self.total_seconds - spent_seconds
        self.selection_seconds = 0.0  # Measured beside the jobs, so longer than the final selection's.
        self.has_training_workers = False
        self.has_member = has_member
        self._candidates: dict[Candidate, None] = {}
        self._final_seconds = 0.0

    def add_candidate(self, candidate: Candidate) -> None:
        if self.has_member:
            self._candidates[candidate] = None
            self._final_seconds = self.estimate_final_seconds()

    def estimate_final_seconds(self, *candidates: Candidate) -> float:
        """Return the time for the test predictions and the report, if `candidates` were added."""
        return self.cost_model.estimate_final_seconds([*self._candidates, *candidates])

    def is_past_deadline(self) -> bool:
        reserve = SHUTDOWN_SECONDS
        if self.has_member:
            reserve += self.selection_seconds + self._final_seconds - MAX_OVERRUN * self.total_seconds
        is_late = self.clock.get_elapsed_seconds() > self.available_seconds - max(reserve, 0)
        return is_late and (not self.has_member or self.has_member())

    def get_capacity(self, list_committed_seconds: Callable[[], Sequence[float]] = list) -> Capacity:
        """`list_committed_seconds` returns the remaining duration of each job that is running or queued."""
        return Capacity(self, list_committed_seconds)


@dataclass
class Capacity:
    """The workers' free time until the deadline, at the moment that a strategy is asked."""

    _budget: Budget
    _list_committed_seconds: Callable[[], Sequence[float]]

    @property
    def slot_count(self) -> int:
        return max(self._budget.cost_model.allocation.slot_count, 1)

    @property
    def total_seconds(self) -> float:
        """Return the whole budget, summed over the slots."""
        return self._budget.total_seconds * self.slot_count

    @property
    def has_training_workers(self) -> bool:
        return self._budget.has_training_workers

    @property
    def remaining_seconds(self) -> float:
        """Return the wall time until the final selection must start."""
        budget = self._budget
        reserve = SHUTDOWN_SECONDS + budget.selection_seconds
        return (budget.available_seconds - reserve - budget.clock.get_elapsed_seconds()) * SAFETY_FACTOR

    @property
    def free_seconds(self) -> float:
        """Return the remaining wall time that no running or queued job needs."""
        return self.remaining_seconds - sum(self._committed_seconds) / self.slot_count

    def can_fit(self, candidate: Candidate, time_fraction: float) -> bool:
        """Return whether all its jobs finish in time, within `time_fraction` of the free capacity."""
        cost_model = self._budget.cost_model
        seconds = self.remaining_seconds - self._budget.estimate_final_seconds(candidate)
        committed = self._committed_seconds
        added = cost_model.estimate_candidate_seconds(candidate)
        if self._budget.has_member and not self._budget.has_member():
            seconds /= FIRST_MEMBER_MARGIN
        if candidate.recipe.frozen:  # Its shards spread evenly, and its heads follow them.
            heads_seconds = cost_model.estimate_job_seconds(FitHeadsJob(candidate, ()))
            makespan = (sum(committed) + added - heads_seconds) / self.slot_count + heads_seconds
        else:
            seconds -= 0 if self.has_training_workers else RAY_START_SECONDS
            fold_seconds = [added / cost_model.fold_count] * cost_model.fold_count
            makespan = compute_makespan([*committed, *fold_seconds], self.slot_count)
        return makespan <= seconds and added <= time_fraction * (seconds * self.slot_count - sum(committed))

    @cached_property
    def _committed_seconds(self) -> Sequence[float]:
        return self._list_committed_seconds()


def compute_makespan(durations: Iterable[float], slot_count: int) -> float:
    """Return the end time of the last job, if each takes the first free slot."""
    free_times = [0.0] * slot_count
    end_time = 0.0
    for duration in durations:
        end_time = free_times[0] + duration
        heapq.heapreplace(free_times, end_time)
    return end_time
