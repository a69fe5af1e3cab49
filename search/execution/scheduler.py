"""Passing a strategy's jobs to an executor, and retrying those that fail."""

import math
import re
import time
from collections import Counter, deque
from functools import cache

from search.execution.allocator import ResourceAllocator
from search.execution.base import Executor
from search.execution.recorder import Recorder
from search.jobs import Job, JobError, JobRequest, JobResult
from search.strategies.base import SearchStrategy
from tasks.colorizations.builtin import colorize_dataset
from tasks.data.resize import Shape
from tasks.plugins import get_plugins
from tasks.runtime.messages import logger
from tasks.runtime.progress import ProgressCallback, progress_display, track_progress
from tasks.training.features import CachedFeatures

MAX_ATTEMPTS = 3
MAX_ATTEMPTS_IF_LOST = 8  # A job seldom causes the loss of its worker: spot instances are preempted.
# The number of jobs that wait on a cluster. An autoscaler adds nodes for them.
MIN_QUEUED_JOBS = 4
MAX_QUEUED_JOBS = 64
NODE_CHECK_SECONDS = 2
WORKER_WAIT_NOTICE_SECONDS = 45  # Longer than a worker takes to start.
OUT_OF_MEMORY = re.compile(
    "MemoryError|out of memory|low on memory|can't allocate memory"
    "|ALLOC(ATION)?_FAILED|unable to find an engine"  # cuBLAS and cuDNN.
)


def schedule_jobs(
    strategy: SearchStrategy,
    executor: Executor,
    recorder: Recorder,
    gpus_per_trial: float | None,
    *,
    is_frozen_only: bool = False,
) -> None:
    """Run the strategy's jobs on `executor` until it has no more or its deadline passes."""
    allocator = ResourceAllocator(executor.list_nodes(), gpus_per_trial, strategy.job_count)
    strategy.tell_allocation(allocator.allocation)
    strategy.tell_executor(is_frozen_only=is_frozen_only)
    with track_progress() as report_progress:
        scheduler = Scheduler(strategy, executor, recorder, allocator, report_progress)
        executor.run_jobs(scheduler)
        scheduler.flush_writes(max_pending=0)


class Scheduler:
    """Implements `JobSource`."""

    def __init__(
        self,
        strategy: SearchStrategy,
        executor: Executor,
        recorder: Recorder,
        allocator: ResourceAllocator,
        report_progress: ProgressCallback,
    ) -> None:
        self._strategy = strategy
        self._executor = executor
        self._recorder = recorder
        self._allocator = allocator
        self._report_progress = report_progress
        self._requests: dict[str, JobRequest] = {}
        self._running_ids: set[str] = set()  # The requests that have a worker.
        self._retry_queue: deque[Job] = deque()
        self._failure_counts: Counter[tuple[Job, bool]] = Counter()  # By job and `is_worker_lost`.
        self._eager_backbones: set[str] = set()
        self._nodes_checked_at = self._last_job_ended_at = time.monotonic()
        self._has_reported_waiting = False
        # Each input is shared once, so that it reaches each node once.
        self._plugins = executor.share_plugins(get_plugins())
        self._split = executor.share_input(strategy.run_directory.split)
        self._share_weights = cache(
            lambda name: executor.share_input(strategy.backbone_store.pretrained[name])
        )
        self._no_features = executor.share_input(None)
        self._share_images = cache(self._colorize_and_share)

    def request_job(self, job_id: str) -> JobRequest | None:
        if self._count_free_slots() <= 0:
            return None
        settings = self._strategy.settings
        # A strategy that queues no job in advance decides on the latest results.
        is_queuing = self._requests and (self._strategy.queue_length or settings.address)
        self.flush_writes(max_pending=self._allocator.allocation.slot_count if is_queuing else 0)
        if not (job := self._retry_queue.popleft() if self._retry_queue else self._strategy.ask()):
            return None
        self._recorder.save_history()
        candidate = job.candidate
        images = self._share_images(candidate.colorization, candidate.recipe.shape)
        feature_cache = self._strategy.run_directory.feature_cache
        features = self._share_features(
            feature_cache.read_features(candidate) if candidate.recipe.frozen else None
        )
        inputs = [self._plugins, self._split, images, self._share_weights(candidate.backbone), features]
        self._requests[job_id] = JobRequest(
            job, inputs, self._allocator.get_allocation(job), settings.patience
        )
        return self._requests[job_id]

    def has_pending_jobs(self) -> bool:
        return bool(self._requests)

    def should_stop(self) -> bool:
        return self._strategy.is_past_deadline()

    def on_job_start(self, job_id: str) -> None:
        self._running_ids.add(job_id)
        self._strategy.tell_started(self._requests[job_id].job)

    def on_job_complete(self, job_id: str, result: JobResult) -> None:
        job = self._pop_request(job_id).job
        self._allocator.record_usage(result.usage)
        if result.eager_reason and job.candidate.backbone not in self._eager_backbones:
            self._eager_backbones.add(job.candidate.backbone)
            message = f"{job.candidate.backbone} trains without a CUDA graph: {result.eager_reason}"
            self._strategy.run_directory.append_log(message)
            logger.info(f"Note: {message}")
        if result.divergence:
            self._mark_failed(job, result.divergence)
        else:
            self._recorder.submit_result(job, result)

    def on_job_error(self, job_id: str, error: JobError) -> None:
        """Queue the job again, with a larger allocation if it ran out of memory, or mark it as failed."""
        if job_id not in self._requests:  # Its result had already arrived.
            return
        request = self._pop_request(job_id)
        job = request.job
        self._strategy.run_directory.append_log(f"{job.candidate.name}: {error.traceback}")
        is_out_of_memory = OUT_OF_MEMORY.search(error.traceback)
        if is_out_of_memory and self._allocator.increase_allocation(job, request.allocation):
            allocation = self._allocator.get_allocation(job)
            logger.info(f"{job.candidate.name} ran out of memory, and is retried with {allocation}.")
            self._retry_queue.append(job)
            return
        self._failure_counts[job, error.is_worker_lost] += 1
        max_attempts = MAX_ATTEMPTS_IF_LOST if error.is_worker_lost and not is_out_of_memory else MAX_ATTEMPTS
        if self._failure_counts[job, error.is_worker_lost] < max_attempts:
            self._retry_queue.append(job)
        elif error.is_worker_lost:
            self._mark_failed(
                job, "it ran out of memory" if is_out_of_memory else "its worker was always lost"
            )
        else:
            self._mark_failed(job, error.traceback.strip().splitlines()[-1])

    def flush_writes(self, max_pending: float) -> None:
        for job, seconds in self._recorder.flush_writes(max_pending):
            self._strategy.tell_completed(job, seconds)
            self._recorder.save_history()
            if not progress_display.get():
                logger.info(self._strategy.get_status().description)

    def poll(self) -> None:
        self.flush_writes(max_pending=math.inf)
        now = time.monotonic()
        if now - self._nodes_checked_at > NODE_CHECK_SECONDS:
            self._nodes_checked_at = now
            self._allocator.update_nodes(self._executor.list_nodes())
            self._strategy.tell_allocation(self._allocator.allocation)
        description, completed, total = self._strategy.get_status()
        allocation = self._allocator.allocation
        is_starting = allocation.slot_count and now - self._last_job_ended_at < WORKER_WAIT_NOTICE_SECONDS
        is_waiting = not (self._running_ids or is_starting)
        if is_waiting:
            notice = f"Waiting for a worker with {allocation} free"
            description += f". {notice}"
            if not self._has_reported_waiting:
                logger.info(f"{notice}.")
        self._has_reported_waiting = is_waiting
        self._report_progress(description, completed, total)

    def _colorize_and_share(self, colorization: str, shape: Shape) -> object:
        dataset = self._strategy.backbone_store.dataset
        return self._executor.share_input(
            colorize_dataset(colorization, dataset.stacks[shape], dataset.encoding)
        )

    def _share_features(self, features: CachedFeatures | None) -> object:
        return self._executor.share_input(features) if features else self._no_features

    def _count_free_slots(self) -> int:
        slot_count = max(self._allocator.allocation.slot_count, 1)
        demand = (
            min(max(slot_count, MIN_QUEUED_JOBS), MAX_QUEUED_JOBS) if self._strategy.settings.address else 0
        )
        return slot_count + max(demand, self._strategy.queue_length) - len(self._requests)

    def _pop_request(self, job_id: str) -> JobRequest:
        self._running_ids.discard(job_id)
        self._last_job_ended_at = time.monotonic()
        return self._requests.pop(job_id)

    def _mark_failed(self, job: Job, cause: str) -> None:
        logger.info(f"{job.candidate.name} failed: {cause}")
        self._strategy.tell_failed(job, cause)
        self._recorder.save_history()
