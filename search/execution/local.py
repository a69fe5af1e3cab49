"""An executor that runs jobs in threads of the driver, which need no time to start."""

import threading
import traceback
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import count
from typing import override

import psutil
import torch

from search.execution.base import JobSource, Nodes
from search.execution.job_runner import run_job
from search.jobs import JobError, JobRequest, JobResult
from tasks.models.frozen_networks import FrozenNetworks
from tasks.plugins import Plugins
from tasks.runtime.heartbeat import Heartbeat
from tasks.runtime.resources import get_core_count, get_memory_limit
from tasks.training.runner import FROZEN_NETWORK_COUNT, TrialRunner

_POLL_SECONDS = 0.2


class _Cancelled(BaseException):
    """Unwinds a running job."""


class _CancellingHeartbeat(Heartbeat):
    def __init__(self) -> None:
        self.is_cancelled = False

    @override
    def record(self) -> None:
        if self.is_cancelled:
            raise _Cancelled


class LocalExecutor:
    def __init__(self, device: torch.device | None = None, *, can_train: bool = True) -> None:
        """Run one job on each core, or one on the GPU `device`.

        Without `can_train`, training waits for Ray, whose workers can be ended if they hang or crash.
        """
        self._device = device or torch.device("cpu")
        self.can_train = can_train

    def list_nodes(self) -> Nodes:
        memory = get_memory_limit() or psutil.virtual_memory().total
        return [{"CPU": get_core_count(), "GPU": int(self._device.type != "cpu"), "memory": memory}]

    def share_input(self, value: object) -> object:
        return value

    def share_plugins(self, plugins: Plugins) -> object:
        return plugins

    def run_jobs(self, source: JobSource) -> None:
        heartbeat = _CancellingHeartbeat()
        frozen_networks = FrozenNetworks(FROZEN_NETWORK_COUNT)
        thread_state = threading.local()

        def run_request(request: JobRequest) -> JobResult:
            thread_count = request.allocation.thread_count
            if not hasattr(thread_state, "runner"):
                torch.set_num_threads(thread_count)
                # Heads are often the last job, so their folds may use every core.
                thread_state.runner = TrialRunner(self._device, get_core_count(), frozen_networks)
            return run_job(thread_state.runner, request.job, request.inputs, heartbeat)

        caller_thread_count = torch.get_num_threads()
        job_ids = map(str, count())
        pending: dict[Future[JobResult], str] = {}
        threads = None
        try:
            while not source.should_stop():
                while request := source.request_job(job_id := next(job_ids)):
                    slot_count = 1 if request.allocation.gpus else request.allocation.slot_count
                    threads = threads or ThreadPoolExecutor(slot_count)
                    pending[threads.submit(run_request, request)] = job_id
                if not pending:
                    return
                for future in filter(Future.running, pending):
                    source.on_job_start(pending[future])
                for future in wait(pending, _POLL_SECONDS, FIRST_COMPLETED).done:
                    _report_result(source, pending.pop(future), future)
                source.poll()
        finally:
            heartbeat.is_cancelled = True
            if threads:
                threads.shutdown(cancel_futures=True)
            torch.set_num_threads(caller_thread_count)


def _report_result(source: JobSource, job_id: str, future: Future[JobResult]) -> None:
    if error := future.exception():
        source.on_job_error(
            job_id, JobError("".join(traceback.format_exception(error)), is_worker_lost=False)
        )
    else:
        source.on_job_complete(job_id, future.result())
