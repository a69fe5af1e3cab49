"""The plain values that pass between strategies, the scheduler and executors."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from tasks.features.store import Features
from tasks.recipe import Candidate
from tasks.training.trial import Trial


class Proposal(NamedTuple):
    """Trials that a strategy asks for. Only those that the run lacks become jobs."""

    candidate: Candidate
    folds: tuple[int, ...]


class Outcome(NamedTuple):
    """What a strategy is told when the trials of a proposal are stored, or one has failed."""

    candidate: Candidate
    seconds: float  # Summed over its jobs.
    error: str | None = None


@dataclass(frozen=True, eq=False)
class ExtractJob:
    """Pass one shard of samples through a frozen backbone."""

    kind: ClassVar[str] = "extract"
    activity: ClassVar[str] = "extracting features with"
    candidate: Candidate
    rows: tuple[int, ...] = field(repr=False)
    is_test: bool = False  # Whether `rows` index the test data.


@dataclass(frozen=True, eq=False)
class FitHeadsJob:
    """Fit the heads of a frozen candidate on its stored features, once without each of `folds`."""

    kind: ClassVar[str] = "heads"
    activity: ClassVar[str] = "fitting heads on"
    candidate: Candidate
    folds: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class FineTuneJob:
    """Train a network without `fold`, and score that fold."""

    kind: ClassVar[str] = "tune"
    activity: ClassVar[str] = "fine-tuning"
    candidate: Candidate
    fold: int
    is_trained: bool = False  # The run's previous version has the network, so only new samples are scored.


type Job = ExtractJob | FitHeadsJob | FineTuneJob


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
    seconds: float = 0
    training_seconds: float = 0  # Processes on one GPU are time-sliced during these. The rest can overlap.
    gpu_memory: float = 0  # The peak, as a fraction of the GPU's memory.


@dataclass(frozen=True)
class JobRequest:
    job: Job = field(repr=False)
    inputs: dict[str, Any] = field(repr=False)  # Results of `Executor.share_input`, by parameter name.
    allocation: Allocation
    stall_timeout_seconds: float  # A job that finishes no batch for this long is ended.


@dataclass(frozen=True)
class JobResult:
    trials: list[Trial] = field(default_factory=list, repr=False)
    usage: Usage = field(default_factory=Usage)
    features: Features | None = field(default=None, repr=False)  # A shard, or a trial's test features.
    divergence: str | None = None
    eager_reason: str | None = None  # Why a GPU ran without a CUDA graph.
    host: str = "the driver"


class JobError(NamedTuple):
    traceback: str  # Ends with the exception, if the job raised one.
    is_worker_lost: bool
