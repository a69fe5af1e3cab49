"""The plain values that pass between strategies, the scheduler and executors."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tasks.recipe import Candidate
from tasks.training.trial import Trial


@dataclass(frozen=True)
class Job:
    """One unit of work: one trial or, for a frozen candidate, the trials of all its folds."""

    candidate: Candidate
    folds: tuple[int, ...]


def create_jobs(candidate: Candidate, folds: list[int]) -> list[Job]:
    if candidate.recipe.frozen and folds:
        return [Job(candidate, tuple(folds))]
    return [Job(candidate, (fold,)) for fold in folds]


@dataclass(frozen=True)
class Allocation:
    """The resources of one job, and the number of such jobs that run at once."""

    cpus: float
    gpus: float
    slot_count: int

    @property
    def thread_count(self) -> int:
        return max(1, int(self.cpus))

    def __str__(self) -> str:
        return f"{self.gpus:g} GPU" if self.gpus else f"{self.cpus:g} CPU"


class Usage(NamedTuple):
    seconds: float
    training_seconds: float = 0  # Processes on one GPU are time-sliced during these. The rest can overlap.
    gpu_memory: float = 0  # The peak, as a fraction of the GPU's memory.


@dataclass(frozen=True)
class JobRequest:
    job: Job = field(repr=False)
    inputs: list[Any] = field(repr=False)  # Results of `Executor.share_input`, in `run_job`'s order.
    allocation: Allocation
    stall_timeout_seconds: float  # A job that finishes no batch for this long is ended.


@dataclass(frozen=True)
class JobResult:
    trials: list[Trial] = field(repr=False)
    usage: Usage
    divergence: str | None = None
    eager_reason: str | None = None  # Why a GPU ran without a CUDA graph.
    features: NDArray[np.float32] | None = field(default=None, repr=False)  # For the feature cache.


class JobError(NamedTuple):
    traceback: str  # Ends with the exception, if the job raised one.
    is_worker_lost: bool
