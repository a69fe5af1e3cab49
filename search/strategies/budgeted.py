"""Search within a time budget. This class owns the list of attempts."""

from collections import deque
from functools import cache
from typing import override

from ensemble.artifacts.paths import HISTORY_FILE, LOG_FILE
from ensemble.report.label_errors import EXPLAINED_ERROR_COUNT
from ensemble.report.matrices import MAX_CLASSES
from search.config.settings import Settings
from search.jobs import Allocation, Job, create_jobs
from search.storage.backbone_store import BackboneStore
from search.storage.history import Attempt, History
from search.storage.run_directory import RunDirectory
from search.strategies.base import RAY_START_SECONDS, SHUTDOWN_SECONDS, Clock, SearchStrategy, Status
from search.strategies.cost_model import CostModel
from search.strategies.deadline import Deadline, compute_makespan
from search.strategies.default_space import DEFAULT_BUDGET, may_have_gpus, resolve_sizes
from search.strategies.frozen_candidates import list_frozen_shapes
from search.strategies.objective import ScreeningObjective
from search.strategies.proposer import CandidateProposer
from tasks.data.resize import Shape
from tasks.recipe import Candidate
from tasks.runtime.errors import InputError

MIN_JOB_SECONDS = 3.0  # With less time left, probing another backbone would be wasted.
MIN_TUNING_SECONDS = 60.0  # Including the start of Ray.
MAX_CONSECUTIVE_FAILURES = 10
COST_PENALTY = 0.2  # A candidate that takes the whole budget breaks even at this relative error reduction.


class BudgetedSearch(SearchStrategy):
    default_fold_count = 3
    queue_length = 0

    def __init__(
        self,
        settings: Settings,
        backbone_store: BackboneStore,
        run_directory: RunDirectory,
        clock: Clock,
        test_sample_count: int = 0,
    ) -> None:
        super().__init__(settings, backbone_store, run_directory, clock, test_sample_count)
        history_path = run_directory.path / HISTORY_FILE
        history = History.read(history_path) if history_path.exists() and run_directory.trials else History()
        self.attempts = list(history.attempts)
        for attempt in self.attempts:
            if attempt.state == "failed":  # The cause may be gone, so its portfolio entry is tried again.
                attempt.portfolio_id = None
        self._spent_seconds = history.spent
        self._budget = settings.budget or DEFAULT_BUDGET
        self._folds = list(run_directory.record.folds)
        self._cost_model = CostModel(backbone_store, len(self._folds), on_gpu=may_have_gpus(settings))
        # A larger test set takes time beyond the budget, so that it cannot displace the training.
        reserved_sample_count = min(test_sample_count, len(backbone_store.dataset.ids))
        # Each heat map of the report takes about as long as two predictions.
        reserved_sample_count += 2 * (
            min(len(run_directory.class_names), MAX_CLASSES) + EXPLAINED_ERROR_COUNT
        )
        self._deadline = Deadline(self._budget, history.spent, reserved_sample_count, self._cost_model)
        self._stop_time = self._deadline.compute_stop_time([], overrun=0)
        self.proposer = CandidateProposer(settings, backbone_store, self._cost_model, self.attempts)
        self.objective = ScreeningObjective(run_directory, settings.selection)
        self._queue: deque[Job] = deque()
        self._start_times: dict[Job, float | None] = {}  # Of each pending job; None until it has a worker.
        self._slot_count = 1
        self._is_frozen_only = False
        self._workers_ready_at = 0.0
        self._should_propose = True  # False once nothing fits; reset when a job ends or slots are added.
        self._consecutive_failure_count = 0
        self._ensemble_summary = "no ensemble yet"
        if not run_directory.list_complete_candidates():
            self._check_budget()

    def _check_budget(self) -> None:
        if self.proposer.propose_frozen_attempt(self._is_within_budget):
            return
        cheapest = self.proposer.propose_cheapest_attempt()
        test_seconds = self._deadline.estimate_test_seconds(cheapest.candidate)
        required = self.clock() + cheapest.trial_seconds + test_seconds + SHUTDOWN_SECONDS
        if required > self._budget:
            raise InputError(
                f"A budget of {self._budget:g} s is too small for any member: start-up and the least "
                f"expensive member take about {required:.0f} s here. "
                f"Give --budget {required * 1.2:.0f}s or more."
            )

    @staticmethod
    @override
    def list_shapes(settings: Settings, side: int, sample_count: int) -> set[Shape]:
        tuned_shapes = {
            Shape(size, settings.recipe.get("fit", "pad")) for size in resolve_sizes(settings, side)
        }
        return tuned_shapes.union(list_frozen_shapes(settings, side, sample_count))

    @override
    def has_work(self, startup_seconds: float = 0) -> bool:
        if self._has_too_many_failures():
            return False
        return self._has_time(startup_seconds) or not self.run_directory.list_complete_candidates()

    @override
    def estimate_disk_bytes(self) -> int:
        """Return the size of one candidate of each backbone, since the final pool is not known."""
        arrays = (array for weights in self.backbone_store.pretrained.values() for array in weights.values())
        return len(self._folds) * sum(array.nbytes for array in arrays)

    @override
    def tell_executor(self, *, is_frozen_only: bool) -> None:
        self._is_frozen_only = is_frozen_only
        self._should_propose = True
        self._start_times.clear()
        self._queue.clear()
        if not is_frozen_only:
            # Ray has started, and its workers still have to import PyTorch.
            self._workers_ready_at = self.clock() + min(self.clock(), RAY_START_SECONDS) / 2
        for attempt in self.attempts:
            is_accepted = attempt.candidate.recipe.frozen or not is_frozen_only
            if is_accepted and self._can_train(attempt.candidate):
                self._queue_next_jobs(attempt)

    @override
    def tell_allocation(self, allocation: Allocation) -> None:
        self._should_propose |= allocation.slot_count > self._slot_count
        self._slot_count = max(allocation.slot_count, 1)
        self._cost_model.on_gpu = allocation.gpus > 0
        self._cost_model.thread_count = allocation.thread_count

    @override
    def ask(self) -> Job | None:
        if not self._queue and self._should_propose and not self._has_too_many_failures():
            attempt = self._propose_attempt()
            self._should_propose = attempt is not None
            if attempt:
                self.attempts.append(attempt)
                self._update_stop_time()
                self._queue_next_jobs(attempt)
        if not self._queue:
            return None
        job = self._queue.popleft()
        self._start_times[job] = None
        return job

    @override
    def tell_started(self, job: Job) -> None:
        self._start_times[job] = self.clock()
        self._workers_ready_at = 0

    @override
    def tell_completed(self, job: Job, seconds: float) -> None:
        del self._start_times[job]
        self._should_propose = True
        if not self._has_too_many_failures():
            self._consecutive_failure_count = 0
        self._cost_model.record_duration(job.candidate, seconds)
        attempt = self._get_attempt(job.candidate)
        attempt.trial_seconds = seconds
        if attempt.state == "screening":
            self._queue_next_jobs(attempt)
        elif not self.run_directory.list_missing_folds(job.candidate):
            attempt.completed_at = self._spent_seconds + self.clock()
        self._update_stop_time()

    @override
    def tell_failed(self, job: Job, cause: str) -> None:
        del self._start_times[job]
        self._should_propose = True
        self._consecutive_failure_count += 1
        self._get_attempt(job.candidate).state = "failed"
        self._queue = deque(queued for queued in self._queue if queued.candidate != job.candidate)
        self._update_stop_time()

    @override
    def tell_selection(self, summary: str, seconds: float) -> None:
        self._ensemble_summary = summary
        self._deadline.selection_seconds = seconds

    @override
    def is_past_deadline(self) -> bool:
        return self.clock() > self._stop_time and bool(self.run_directory.list_complete_candidates())

    @override
    def get_status(self) -> Status:
        total = self._deadline.available_seconds
        return Status(
            f"{len(self.attempts)} candidates tried; {self._ensemble_summary}",
            min(self.clock(), total),
            total,
        )

    @override
    def get_history(self, *, is_final: bool = False) -> History:
        """A search that ended normally records its whole budget, so that the same command does nothing."""
        spent = self._spent_seconds + self.clock()
        if is_final and not self._has_too_many_failures():
            spent = max(self._budget, self._spent_seconds)
        return History.model_construct(spent=spent, attempts=self.attempts)

    @override
    def list_incomplete_work(self) -> list[str]:
        log = f"{LOG_FILE} in {self.run_directory.store.location}"
        if not self.run_directory.list_complete_candidates():
            return [f"No candidate could be trained. See {log}."]
        if self._has_too_many_failures():
            return [
                f"The search stopped after {MAX_CONSECUTIVE_FAILURES} consecutive jobs failed; see {log}. "
                "The same command uses the rest of the budget."
            ]
        return [
            f"{attempt.candidate.name} is damaged; a larger --budget trains it again."
            for attempt in self.attempts
            if attempt.completed_at and self.run_directory.list_missing_folds(attempt.candidate)
        ]

    def _get_attempt(self, candidate: Candidate) -> Attempt:
        return next(attempt for attempt in reversed(self.attempts) if attempt.candidate == candidate)

    def _has_too_many_failures(self) -> bool:
        return self._consecutive_failure_count >= MAX_CONSECUTIVE_FAILURES

    def _has_time(self, startup_seconds: float = 0) -> bool:
        now = self.clock() + startup_seconds
        # The first test needs no cost estimate, so a finished run loads no backbone.
        return (
            self._deadline.compute_remaining_seconds([], now) > MIN_JOB_SECONDS
            and self._deadline.compute_remaining_seconds(self._list_live_candidates(), now) > MIN_JOB_SECONDS
        )

    def _propose_attempt(self) -> Attempt | None:
        attempt = None
        if self._has_time():
            remaining = self._deadline.compute_remaining_seconds(self._list_live_candidates(), self.clock())
            # Time that is too short for fine-tuning on a CPU goes to frozen candidates.
            is_too_short = (
                self._is_frozen_only and not self._cost_model.on_gpu and remaining < MIN_TUNING_SECONDS
            )
            for min_fraction in (0.5, 1.0) if is_too_short else (0.0,):
                attempt = attempt or self.proposer.propose_frozen_attempt(
                    self._is_within_budget, min_fraction
                )
            if not attempt and not self._is_frozen_only:
                attempt = self.proposer.propose_tuned_attempt(self._is_within_budget)
        return attempt or (None if self.attempts else self.proposer.propose_cheapest_attempt())

    def _can_train(self, candidate: Candidate) -> bool:
        """A candidate of an earlier command may need a shape or weights that this command lacks."""
        store = self.backbone_store
        return (
            candidate.recipe.shape in store.dataset.stacks
            and candidate.weights == store.weights_digests.get(candidate.backbone, "")
            and store.load_optional_weights(candidate.backbone)
        )

    def _list_live_candidates(self) -> list[Candidate]:
        return [
            attempt.candidate
            for attempt in self.attempts
            if attempt.is_live and self._can_train(attempt.candidate)
        ]

    def _update_stop_time(self) -> None:
        self._stop_time = self._deadline.compute_stop_time(self._list_live_candidates())

    def _queue_next_jobs(self, attempt: Attempt) -> None:
        """Queue an adaptive candidate's screening fold, or an accepted candidate's missing folds."""
        candidate = attempt.candidate
        if attempt.state == "screening" and self.objective.is_screened(candidate):
            self._evaluate_screened_attempt(attempt)
        if attempt.state == "screening":
            self._queue.append(Job(candidate, (self.objective.fold,)))
        elif attempt.state == "accepted":
            self._queue.extend(create_jobs(candidate, self.run_directory.list_missing_folds(candidate)))

    def _evaluate_screened_attempt(self, screened: Attempt) -> None:
        """Accept or prune `screened`, and tell the sampler the value of every attempt that lacks one."""
        accepted = [attempt.candidate for attempt in self.attempts if attempt.state == "accepted"]
        pool = list(dict.fromkeys([*self.run_directory.list_complete_candidates(), *accepted]))
        compute_gain = cache(lambda candidate: self.objective.compute_gain(candidate, pool))
        for attempt in self.attempts:
            candidate = attempt.candidate
            if (
                attempt.value is None
                and not candidate.recipe.frozen
                and self.objective.is_screened(candidate)
            ):
                cost = attempt.trial_seconds * len(self._folds) / (self._budget * self._slot_count)
                value = compute_gain(candidate) - COST_PENALTY * cost
                self.proposer.sampler.tell(attempt.parameters, value)
                attempt.value = value
        screened.state = "accepted" if compute_gain(screened.candidate) > 0 else "pruned"

    def _is_within_budget(self, candidate: Candidate, time_fraction: float) -> bool:
        """Return whether all its jobs finish in time, within `time_fraction` of the free capacity."""
        estimate_seconds = self._cost_model.estimate_job_seconds
        now = max(self.clock(), self._workers_ready_at)
        remaining = self._deadline.compute_remaining_seconds(self._list_live_candidates(), now)
        committed = [
            max(estimate_seconds(job.candidate) - (now - (start_time or now)), 0)
            for job, start_time in self._start_times.items()
        ]
        for job in self._start_times:
            if self._get_attempt(job.candidate).state == "screening":  # It may need its other folds.
                committed += [estimate_seconds(job.candidate)] * (len(self._folds) - 1)
        added = [estimate_seconds(candidate)] * len(create_jobs(candidate, self._folds))
        test_seconds = self._deadline.estimate_test_seconds(candidate)
        capacity = remaining * self._slot_count - sum(committed)
        return (
            sum(added) + test_seconds * self._slot_count <= time_fraction * capacity
            and compute_makespan(committed + added, self._slot_count) + test_seconds <= remaining
        )
