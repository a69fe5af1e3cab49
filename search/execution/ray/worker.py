"""The Ray Tune actor. It is reused between jobs, with its imports and its trainer."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import ray
from ray import tune

from search.jobs import Allocation, Job, JobRequest, JobResult
from tasks.runtime.cli import raise_gc_threshold
from tasks.runtime.heartbeat import Heartbeat

if TYPE_CHECKING:
    from tasks.training.runner import TrialRunner


class Worker(tune.Trainable):
    runner: TrialRunner

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        allocation: Allocation = config["request"].allocation
        return tune.PlacementGroupFactory([{"CPU": allocation.cpus, "GPU": allocation.gpus}])

    def setup(self, config: dict[str, Any]) -> None:
        raise_gc_threshold()
        self.job_thread = ThreadPoolExecutor(1)
        self.job_thread.submit(self.create_runner, config["request"].allocation).result()
        gc.freeze()  # Later collections skip the objects of the libraries.

    def create_runner(self, allocation: Allocation) -> None:
        import torch

        from tasks.runtime.device import get_training_device
        from tasks.training.runner import TrialRunner

        torch.backends.cudnn.benchmark = True
        torch.set_num_threads(allocation.thread_count)
        # Ray does not hide the GPUs from a job that requests none.
        self.runner = TrialRunner(get_training_device(gpu=allocation.gpus > 0), allocation.thread_count)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        request: JobRequest = self.config["request"]
        inputs = dict(zip(request.inputs, ray.get(list(request.inputs.values())), strict=True))
        heartbeat = Heartbeat()
        future = self.job_thread.submit(self.run_job, request.job, inputs, heartbeat)
        timeout = request.stall_timeout_seconds
        while not wait([future], timeout=1).done:
            if heartbeat.get_idle_seconds() > timeout:
                threading.Timer(1, os._exit, [1]).start()  # A thread cannot be cancelled.
                raise TimeoutError(f"no batch finished in {timeout:g} s, so the trial was ended")
        return {"done": True, "job_result": replace(future.result(), host=ray.util.get_node_ip_address())}

    def run_job(self, job: Job, inputs: dict[str, Any], heartbeat: Heartbeat) -> JobResult:
        from search.execution.job_runner import run_job

        return run_job(self.runner, job, inputs, heartbeat)
