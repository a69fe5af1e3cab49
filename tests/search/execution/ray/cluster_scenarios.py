"""Scenarios on a Ray cluster of several nodes on loopback. Each runs in a process of its own.

python cluster_scenarios.py SCENARIO RUN DATA SETTINGS
"""

import os
import random
import signal
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

from search.execution.ray.session import PRIVATE_RAY_ENVIRONMENT, RAY_ENVIRONMENT

os.environ |= RAY_ENVIRONMENT | PRIVATE_RAY_ENVIRONMENT

import ray.tune
from ray.cluster_utils import Cluster

import search.execution.local
import search.execution.ray.executor
import search.pipeline
from search import run_search
from tasks.runtime.resources import get_core_count
from tasks.training.trial import Trial  # noqa: F401
from tests.conftest import run_jobs_in_driver
from tests.trivial_worker import TrivialWorker

scenario, run, data, config = sys.argv[1], Path(sys.argv[2]), *sys.argv[3:5]
NODE = {"resources": {"TPU": 0}, "num_gpus": 0, "object_store_memory": 2**28}


@contextmanager
def start_cluster(head_cpus):
    with (
        tempfile.TemporaryDirectory(prefix="", dir="/tmp") as scratch,
        patch("ray._private.node.Node.start_api_server"),
        patch("ray._private.node.Node.start_monitor"),
        patch("ray._private.node.Node.start_log_monitor"),
    ):
        # Ray records the address of the latest cluster in this directory, and does not create it.
        os.environ["RAY_TMPDIR"] = scratch
        Path(scratch, "ray").mkdir()
        head = {"num_cpus": head_cpus, "include_dashboard": False, "temp_dir": scratch}
        nodes = Cluster(True, head_node_args=NODE | head)
        try:
            yield nodes
        finally:
            nodes.shutdown()


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def read_trial_timestamps():
    return {file.name: file.stat().st_mtime_ns for file in run.glob("logits/*.parquet")}


def add_and_remove_nodes():
    """The head cannot train. A node joins, is removed in the middle of a trial, and another joins."""
    stall_marker, log = run.with_name("stall_marker"), run.with_name("trained")

    class InstrumentedWorker(TrivialWorker):
        def run_job(self, job, *inputs):
            if job.candidate.seed == 2 and not stall_marker.exists():
                stall_marker.touch()
                time.sleep(3600)
            with log.open("a") as file:
                print(job.candidate.seed, job.fold, ray.get_runtime_context().get_node_id(), file=file)
            return super().run_job(job, *inputs)

    with (
        start_cluster(head_cpus=0) as nodes,
        patch("search.execution.ray.executor.Worker", InstrumentedWorker),
    ):
        settings = {"config": config, "seeds": 4, "address": nodes.address}
        driver = threading.Thread(target=run_search, args=(data, run), kwargs=settings, daemon=True)
        driver.start()
        wait_until(ray.is_initialized)
        time.sleep(2)
        first = nodes.add_node(num_cpus=1, wait=False, **NODE)
        wait_until(stall_marker.exists)
        nodes.remove_node(first, allow_graceful=False)
        nodes.add_node(num_cpus=1, wait=False, **NODE)
        wait_until(lambda: not driver.is_alive())


def kill_drivers():
    """Twenty drivers die, each just before one of its first operations on the run's files, or soon after.

    Each driver on Ray waits seconds for a worker's imports, so three of four run their trials in threads.
    """

    def run_trivial_job(_runner, *arguments):
        time.sleep(0.01 * get_core_count())  # The rate of Ray.
        return TrivialWorker.run_job(None, *arguments)

    def run_driver(operation_index, delay, uses_ray):
        operations = iter(range(10**9))

        def kill_at_operation(event, arguments):
            touches = event in ("open", "os.rename", "os.remove") and str(run) in str(arguments[0])
            if touches and ".partial" in str(arguments[0]) and next(operations) == operation_index:
                threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL]).start()
                time.sleep(0 if delay else 10)

        sys.addaudithook(kill_at_operation)
        with nullcontext() if uses_ray else run_jobs_in_driver():
            run_search(data, run, config=config, seeds=150, address=address)
        os._exit(0)

    # Forked before Ray starts, so that no driver spends seconds on imports.
    search.execution.ray.executor.Worker = TrivialWorker
    search.execution.local.run_job = run_trivial_job
    read_end, write_end = os.pipe()
    if supervisor := os.fork():
        with start_cluster(head_cpus=1) as nodes:
            os.write(write_end, nodes.address.encode())
            status = os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1])
        sys.exit(status)
    os.close(write_end)  # So that the read ends if the cluster fails to start.
    address, rng, timestamps = os.read(read_end, 100).decode(), random.Random(0), {}
    assert address
    for driver_index, operation_index in enumerate([*(rng.randrange(36) for _ in range(20)), None]):
        delay = rng.choice([0, rng.uniform(0, 0.2)])
        if not (driver := os.fork()):
            run_driver(operation_index, delay, uses_ray=driver_index % 4 == 0)
        status = os.waitstatus_to_exitcode(os.waitpid(driver, 0)[1])
        assert status == (0 if operation_index is None else -signal.SIGKILL)
        assert timestamps.items() <= read_trial_timestamps().items()
        timestamps = read_trial_timestamps()
        print(len(timestamps), flush=True)


globals()[scenario]()
