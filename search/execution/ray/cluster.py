"""The nodes of the connected Ray cluster, and whether they can run trials."""

from collections.abc import Callable
from pathlib import Path

import ray

from search.execution.base import Nodes
from tasks.runtime.device import find_gpu_problem
from tasks.runtime.messages import logger

AUTOSCALER_FILE = Path("~/ray_bootstrap_config.yaml")  # `ray up` writes it on the head.


def list_live_nodes() -> Nodes:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def find_node_gpu_problem(*, is_cluster: bool) -> str | None:
    """Return why PyTorch cannot use a GPU that Ray counts, or None if it can or there is no GPU."""
    if not any(node.get("GPU") for node in list_live_nodes()):
        return None
    if not is_cluster:
        return find_gpu_problem()
    problem: str | None = ray.get(ray.remote(num_cpus=0, num_gpus=0.01)(find_gpu_problem).remote())
    return problem


def wait_for_worker(gpus_per_trial: float | None, should_stop: Callable[[], bool]) -> bool:
    """Request a worker from a cluster that has none, and return whether one joined before `should_stop`.

    The request is a task, which ends with the driver. A request through the autoscaler's own interface
    would outlive a killed driver and keep machines running.
    """
    nodes = list_live_nodes()
    resource = "GPU" if gpus_per_trial else "CPU"
    if any(node.get(resource) for node in nodes):
        return True
    if any(node.get("CPU") for node in nodes) and not AUTOSCALER_FILE.expanduser().exists():
        return True  # Its workers have no GPU and none will join, which `choose_allocation` reports.
    logger.info(f"Waiting for a worker with a {resource} to join the cluster.")
    request = ray.remote(num_cpus=1, num_gpus=gpus_per_trial or 0, max_retries=-1)(lambda: None).remote()
    while not ray.wait([request], timeout=1)[0]:
        if should_stop():
            ray.cancel(request)
            return False
    return True
