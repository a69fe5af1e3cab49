"""Choosing where jobs run: on Ray, or in the driver for as long as Ray would add no resources."""

from pathlib import Path

from search.config.settings import Settings
from search.execution.base import Executor
from search.execution.local import LocalExecutor
from search.execution.ray.session import connect_ray
from search.execution.scheduler import Scheduler
from search.strategies.default_space import may_have_gpus
from tasks.runtime.cuda_support import find_cuda_problem, has_nvidia_gpu
from tasks.runtime.errors import InputError
from tasks.runtime.messages import logger


class Executors:
    def __init__(self, settings: Settings, log_path: Path, executor: Executor | None = None) -> None:
        """Use `executor` for every job, if it is given."""
        self._settings = settings
        self._log_path = log_path
        self._executor = executor
        self.gpu_problem: str | None = None  # Why a GPU that is present is not used.

    def run_jobs(self, scheduler: Scheduler) -> None:
        settings = self._settings
        if self._executor:
            scheduler.run_jobs(self._executor, settings.gpus_per_trial)
            return
        if not (settings.address or settings.gpus_per_trial or may_have_gpus(settings)):
            if settings.gpus_per_trial is None and has_nvidia_gpu():
                self.gpu_problem = find_cuda_problem()
            scheduler.run_jobs(LocalExecutor(can_train=False), gpus_per_trial=0)
        if scheduler.has_work():
            self._run_on_ray(scheduler)

    def _run_on_ray(self, scheduler: Scheduler) -> None:
        address = self._settings.address
        gpus_per_trial = self._settings.gpus_per_trial
        with connect_ray(address, self._log_path, use_gpu=bool(gpus_per_trial)):
            # Ray reads its settings when it is imported, which `connect_ray` has done.
            from search.execution.ray.cluster import find_node_gpu_problem, wait_for_worker
            from search.execution.ray.executor import TuneExecutor

            if address and not wait_for_worker(gpus_per_trial, scheduler.should_stop):
                return
            if gpus_per_trial != 0 and (problem := find_node_gpu_problem(is_cluster=bool(address))):
                if gpus_per_trial:
                    raise InputError(f"--gpus-per-trial {gpus_per_trial:g} needs a usable GPU. {problem}")
                gpus_per_trial = 0
                self.gpu_problem = problem
                logger.info(f"Note: The GPU is unusable. {problem}")
            scheduler.run_jobs(TuneExecutor(), gpus_per_trial)
