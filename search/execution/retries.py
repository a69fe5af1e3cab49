"""Whether a job that raised an error, or lost its worker, runs again."""

import re
from collections import Counter

from search.execution.allocator import ResourceAllocator
from search.jobs import Job, JobError, JobRequest
from tasks.runtime.messages import logger

MAX_ATTEMPTS = 3
MAX_ATTEMPTS_IF_LOST = 8  # A job seldom causes the loss of its worker: spot instances are preempted.
OUT_OF_MEMORY = re.compile(
    "MemoryError|out of memory|low on memory|can't allocate memory"
    "|ALLOC(ATION)?_FAILED|unable to find an engine"  # cuBLAS and cuDNN.
)


class RetryPolicy:
    def __init__(self) -> None:
        self._failure_counts: Counter[tuple[Job, bool]] = Counter()  # By job and `is_worker_lost`.

    def find_fatal_cause(
        self, request: JobRequest, error: JobError, allocator: ResourceAllocator
    ) -> str | None:
        """Return why the job has failed for good, or None to retry it: with more memory, if it ran out."""
        job = request.job
        is_out_of_memory = OUT_OF_MEMORY.search(error.traceback)
        if is_out_of_memory and allocator.increase_allocation(job, request.allocation):
            allocation = allocator.get_allocation(job)
            logger.info(f"{job.candidate.name} ran out of memory, and is retried with {allocation}.")
            return None
        self._failure_counts[job, error.is_worker_lost] += 1
        max_attempts = MAX_ATTEMPTS_IF_LOST if error.is_worker_lost and not is_out_of_memory else MAX_ATTEMPTS
        if self._failure_counts[job, error.is_worker_lost] < max_attempts:
            return None
        if not error.is_worker_lost:
            return error.traceback.strip().splitlines()[-1]
        return "it ran out of memory" if is_out_of_memory else "its worker was always lost"
