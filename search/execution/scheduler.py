"""Asking a strategy for proposals, passing their jobs to an executor, and telling it the outcomes."""

import math
import time

from search.config.settings import Settings
from search.execution.allocator import ResourceAllocator
from search.execution.base import Executor
from search.execution.inputs import JobInputs
from search.execution.planner import JobPlanner
from search.execution.recorder import Recorder
from search.execution.retries import RetryPolicy
from search.jobs import ExtractJob, FineTuneJob, Job, JobError, JobRequest, JobResult, Proposal
from search.storage.backbone_store import BackboneStore
from search.strategies.base import Strategy
from search.strategies.budget import Budget
from tasks.recipe import Candidate
from tasks.runtime.messages import logger
from tasks.runtime.progress import progress_display, track_progress

# The number of jobs that wait on a cluster. An autoscaler adds nodes for them.
MIN_QUEUED_JOBS = 4
MAX_QUEUED_JOBS = 64
NODE_CHECK_SECONDS = 2
WORKER_WAIT_NOTICE_SECONDS = 45  # Longer than a worker takes to start.


class Scheduler:
    """Implements `JobSource`. Jobs that one executor cannot run remain queued for the next."""

    def __init__(
        self,
        strategy: Strategy,
        planner: JobPlanner,
        recorder: Recorder,
        budget: Budget,
        backbone_store: BackboneStore,
        settings: Settings,
        *,
        trial_count: int | None = None,
        job_count: int | None = None,
    ) -> None:
        """Where they are known, `trial_count` counts the missing trials, and `job_count` the run's jobs."""
        self._job_count = job_count
        self._strategy = strategy
        self._planner = planner
        self._recorder = recorder
        self._budget = budget
        self._backbone_store = backbone_store
        self._settings = settings
        self._trial_count = trial_count
        self._stored_trial_count = len(planner.run_directory.trials)
        self._retry_policy = RetryPolicy()
        self._requests: dict[str, JobRequest] = {}
        self._start_times: dict[str, float] = {}  # Of the requests that have a worker.
        self._should_ask = True  # False once nothing fits; reset when a job ends or slots are added.
        self._eager_backbones: set[str] = set()
        self._has_reported_waiting = False
        self.failure_causes: dict[Candidate, str] = {}
        self.ensemble_summary = "no ensemble yet"

    def has_work(self) -> bool:
        return bool(self._planner.ready_jobs or self._should_ask) and not self.should_stop()

    def run_jobs(self, executor: Executor, gpus_per_trial: float | None) -> None:
        """Run jobs until `executor` can run no more, or the deadline passes."""
        self._executor = executor
        self._budget.has_training_workers = executor.can_train
        self._allocator = ResourceAllocator(executor.list_nodes(), gpus_per_trial, self._job_count)
        self._inputs = JobInputs(executor, self._planner, self._backbone_store)
        self._budget.cost_model.allocation = self._allocator.allocation
        self._nodes_checked_at = self._last_job_ended_at = time.monotonic()
        with track_progress() as self._report_progress:
            executor.run_jobs(self)
            self._flush_writes(max_pending=0)
        del self._inputs

    def request_job(self, job_id: str) -> JobRequest | None:
        if self._count_free_slots() <= 0:
            return None
        job = self._take_job(max_pending_writes=self._allocator.allocation.slot_count)
        if not (job := job or self._take_job(max_pending_writes=0)):
            return None
        allocation = self._allocator.get_allocation(job)
        self._requests[job_id] = JobRequest(
            job, self._inputs.share_inputs(job), allocation, self._settings.patience
        )
        return self._requests[job_id]

    def has_pending_jobs(self) -> bool:
        return bool(self._requests)

    def should_stop(self) -> bool:
        return self._budget.is_past_deadline()

    def on_job_start(self, job_id: str) -> None:
        self._start_times.setdefault(job_id, self._budget.clock.get_elapsed_seconds())

    def on_job_complete(self, job_id: str, result: JobResult) -> None:
        job = self._pop_request(job_id).job
        candidate = job.candidate
        append_log = self._planner.run_directory.append_log
        append_log(f"{job.kind} {candidate.name} on {result.host} in {result.usage.seconds:.2f} s")
        self._allocator.record_usage(result.usage)
        if result.eager_reason and candidate.backbone not in self._eager_backbones:
            self._eager_backbones.add(candidate.backbone)
            message = f"{candidate.backbone} trains without a CUDA graph: {result.eager_reason}"
            append_log(message)
            logger.info(f"Note: {message}")
        if result.divergence:
            self._fail_job(job, result.divergence)
        else:
            self._budget.cost_model.record_duration(job, result.usage.seconds)
            self._recorder.submit_result(job, result)

    def on_job_error(self, job_id: str, error: JobError) -> None:
        if job_id not in self._requests:  # Its result had already arrived.
            return
        request = self._pop_request(job_id)
        self._planner.run_directory.append_log(f"{request.job.candidate.name}: {error.traceback}")
        if cause := self._retry_policy.find_fatal_cause(request, error, self._allocator):
            self._fail_job(request.job, cause)
        else:
            self._planner.ready_jobs.appendleft(request.job)

    def poll(self) -> None:
        self._flush_writes(max_pending=math.inf)
        now = time.monotonic()
        if now - self._nodes_checked_at > NODE_CHECK_SECONDS:
            self._nodes_checked_at = now
            self._allocator.update_nodes(self._executor.list_nodes())
        allocation = self._allocator.allocation
        self._should_ask |= allocation.slot_count > self._budget.cost_model.allocation.slot_count
        self._budget.cost_model.allocation = allocation
        description, completed, total = self._describe_progress()
        is_starting = allocation.slot_count and now - self._last_job_ended_at < WORKER_WAIT_NOTICE_SECONDS
        is_waiting = not (self._start_times or is_starting)
        if is_waiting:
            notice = f"Waiting for a worker with {allocation} free"
            description += f". {notice}"
            if not self._has_reported_waiting:
                logger.info(f"{notice}.")
        self._has_reported_waiting = is_waiting
        self._report_progress(description, completed, total)

    def _take_job(self, max_pending_writes: int) -> Job | None:
        self._flush_writes(max_pending_writes)
        ready_jobs = self._planner.ready_jobs
        while not ready_jobs and self._should_ask:
            if proposal := self._strategy.ask(self._budget.get_capacity(self._estimate_committed_seconds)):
                self._add_proposal(proposal)
            else:
                self._should_ask = False
        if job := next(filter(self._can_run, ready_jobs), None):
            ready_jobs.remove(job)
        return job

    def _can_run(self, job: Job) -> bool:
        return self._executor.can_train or not isinstance(job, FineTuneJob) or job.is_trained

    def _add_proposal(self, proposal: Proposal) -> None:
        candidate = proposal.candidate
        self._recorder.save_history()
        if candidate.recipe.frozen or not self._planner.previous:
            self._recorder.record_weights(candidate)
        self._planner.add_proposal(proposal)
        self._budget.add_candidate(candidate)
        self._tell_outcomes()

    def _estimate_committed_seconds(self) -> list[float]:
        """Return the remaining duration of each job that is running or queued."""
        estimate_seconds = self._budget.cost_model.estimate_job_seconds
        now = self._budget.clock.get_elapsed_seconds()
        durations = [
            max(estimate_seconds(request.job) - (now - self._start_times.get(job_id, now)), 0)
            for job_id, request in self._requests.items()
        ]
        return durations + list(map(estimate_seconds, self._planner.iter_waiting_jobs()))

    def _flush_writes(self, max_pending: float) -> None:
        for job, seconds in self._recorder.flush_writes(max_pending):
            self._planner.complete_job(job, seconds)
            self._tell_outcomes()
            if not isinstance(job, ExtractJob) and not progress_display.get():
                logger.info(self._describe_progress()[0])

    def _fail_job(self, job: Job, cause: str) -> None:
        self._planner.fail_job(job, cause)
        self._tell_outcomes()

    def _tell_outcomes(self) -> None:
        while self._planner.outcomes:
            outcome = self._planner.outcomes.popleft()
            if outcome.error:
                logger.info(f"{outcome.candidate.name} failed: {outcome.error}")
                self.failure_causes[outcome.candidate] = outcome.error
            self._strategy.tell(outcome)
            self._should_ask = True
            self._recorder.save_history()

    def _describe_progress(self) -> tuple[str, float, float]:
        """Return a description, the completed amount and the total."""
        if self._trial_count is not None:
            count = len(self._planner.run_directory.trials) - self._stored_trial_count
            return f"{count} of {self._trial_count} trials", count, self._trial_count
        total = self._budget.available_seconds
        elapsed = min(self._budget.clock.get_elapsed_seconds(), total)
        description = f"{total - elapsed:.0f} s left; {self.ensemble_summary}"
        if request := next(iter(self._requests.values()), None):
            description += f"; {request.job.activity} {request.job.candidate.describe()}"
        return description, elapsed, total

    def _count_free_slots(self) -> int:
        """Count one queued job too, so that a worker does not wait while the driver prepares the next."""
        slot_count = max(self._allocator.allocation.slot_count, 1)
        queue_length = min(max(slot_count, MIN_QUEUED_JOBS), MAX_QUEUED_JOBS) if self._settings.address else 1
        return slot_count + queue_length - len(self._requests)

    def _pop_request(self, job_id: str) -> JobRequest:
        self._start_times.pop(job_id, None)
        self._last_job_ended_at = time.monotonic()
        return self._requests.pop(job_id)
