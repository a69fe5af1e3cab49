"""The interface between scheduling and whatever runs the jobs."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from search.jobs import JobError, JobRequest, JobResult
from tasks.plugins import Plugins

type Nodes = Sequence[Mapping[str, float]]  # Each node's "CPU", "GPU" and "memory".


class JobSource(Protocol):
    """The scheduler as an executor sees it. The executor chooses a unique `job_id` for each request."""

    def request_job(self, job_id: str) -> JobRequest | None:
        """Return None if nothing can start now. If no job is pending either, the executor is done."""

    def has_pending_jobs(self) -> bool: ...

    def on_job_start(self, job_id: str) -> None: ...

    def on_job_complete(self, job_id: str, result: JobResult) -> None: ...

    def on_job_error(self, job_id: str, error: JobError) -> None: ...

    def poll(self) -> None:
        """Process finished writes and node changes, and report progress. Call it several times a second."""

    def should_stop(self) -> bool:
        """Return whether the running jobs must be cancelled."""


class Executor(Protocol):
    can_train: bool  # If not, the jobs that train a network wait for another executor.

    def list_nodes(self) -> Nodes: ...

    def share_input(self, value: object) -> object:
        """Make `value` available to workers, and return what a `JobRequest` carries in its place."""

    def share_plugins(self, plugins: Plugins) -> object:
        """Like `share_input`, but including the code, which a worker may not have installed."""

    def run_jobs(self, source: JobSource) -> None:
        """Run jobs until `source` has no more or says to stop."""
