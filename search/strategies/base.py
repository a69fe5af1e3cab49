"""The interface of a search strategy. It is asked for jobs and told their outcomes, and writes no file."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from search.config.settings import Settings
from search.jobs import Allocation, Job
from search.storage.backbone_store import BackboneStore
from search.storage.history import History
from search.storage.run_directory import RunDirectory
from tasks.data.resize import Shape

type Clock = Callable[[], float]  # The command's elapsed seconds, excluding downloads.

RAY_START_SECONDS = 12.0  # Until a worker has imported PyTorch, on a laptop.
SHUTDOWN_SECONDS = 3.0  # To stop Ray and write the report.


class Status(NamedTuple):
    description: str
    completed: float
    total: float


class SearchStrategy(ABC):
    """The constructor raises `InputError` for settings that cannot work, before Ray starts."""

    default_fold_count: ClassVar[int]
    queue_length: ClassVar[int]  # How many jobs to request beyond those that run.
    job_count: int | None = None  # Including finished jobs, where the total is known in advance.

    def __init__(
        self,
        settings: Settings,
        backbone_store: BackboneStore,
        run_directory: RunDirectory,
        clock: Clock,
        test_sample_count: int = 0,
    ) -> None:
        self.settings = settings
        self.backbone_store = backbone_store
        self.run_directory = run_directory
        self.clock = clock
        self.test_sample_count = test_sample_count

    @staticmethod
    @abstractmethod
    def list_shapes(settings: Settings, side: int, sample_count: int) -> set[Shape]:
        """Return every shape that it may train on, so that each file is decoded once."""

    @abstractmethod
    def has_work(self, startup_seconds: float = 0) -> bool:
        """Return whether an executor that needs `startup_seconds` to start would get a job."""

    @abstractmethod
    def estimate_disk_bytes(self) -> int:
        """Return the approximate size of the weights that its jobs will produce."""

    @abstractmethod
    def ask(self) -> Job | None:
        """Return None if nothing can start now. If no job is running either, the search is over."""

    def tell_executor(self, *, is_frozen_only: bool) -> None:  # noqa: B027
        """Take note that an executor is about to request jobs, and whether only frozen candidates suit it."""

    def tell_allocation(self, allocation: Allocation) -> None:  # noqa: B027
        """Take note of the resources of later jobs, which change when nodes join or leave."""

    def tell_started(self, job: Job) -> None:  # noqa: B027
        """Take note that the job has a worker."""

    @abstractmethod
    def tell_completed(self, job: Job, seconds: float) -> None:
        """Take note that the job's trials are in the run directory."""

    @abstractmethod
    def tell_failed(self, job: Job, cause: str) -> None:
        """Take note that the job will not be retried."""

    def tell_selection(self, summary: str, seconds: float) -> None:  # noqa: B027
        """Take note of an interim ensemble, and of the time that its selection took."""

    @abstractmethod
    def is_past_deadline(self) -> bool: ...

    @abstractmethod
    def get_status(self) -> Status: ...

    def get_history(self, *, is_final: bool = False) -> History | None:
        """Return the state to store for the next command, if the trials alone do not determine it."""
        return None

    @abstractmethod
    def list_incomplete_work(self) -> list[str]:
        """Return one message for each requested result that is missing."""
