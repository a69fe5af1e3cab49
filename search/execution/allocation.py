"""Dividing the nodes' resources between concurrent jobs."""

import math

from search.execution.base import Nodes
from search.jobs import Allocation
from tasks.runtime.errors import InputError

INITIAL_GPU_FRACTION = 0.5  # Two jobs, so that one trains while the other builds or stores its network.
MEMORY_BYTES_PER_JOB = 2 * 2**30
MAX_CORES_PER_GPU_JOB = 4


def get_default_gpu_fraction(
    nodes: Nodes, job_count: int | None, fraction: float = INITIAL_GPU_FRACTION
) -> float:
    """Return `fraction`, or 1 where that keeps a GPU from idling while two jobs share another."""
    gpu_count = sum(node.get("GPU", 0) for node in nodes)
    if not gpu_count:
        return 0.0
    return 1.0 if job_count and job_count <= gpu_count else fraction


def choose_allocation(nodes: Nodes, gpus_per_trial: float | None, job_count: int | None) -> Allocation:
    """Return one job's allocation. `job_count` is the run's total, if it is known in advance."""
    gpus = get_default_gpu_fraction(nodes, job_count) if gpus_per_trial is None else gpus_per_trial
    return _allocate_gpus(nodes, gpus) if gpus else _allocate_cpus(nodes, job_count)


def _allocate_gpus(nodes: Nodes, gpus: float) -> Allocation:
    gpu_nodes = [node for node in nodes if node.get("GPU")]
    if not gpu_nodes:
        raise InputError(
            f"--gpus-per-trial {gpus:g} needs a GPU, and no node has one. Omit it to use the CPU."
        )
    slot_counts = [int(node["GPU"]) * int(1 / gpus + 1e-9) for node in gpu_nodes]
    # The core count must not limit the number of jobs on a GPU.
    cpus = min(node.get("CPU", 0) / count for node, count in zip(gpu_nodes, slot_counts, strict=True))
    whole_cpus = min(int(cpus), MAX_CORES_PER_GPU_JOB)
    return Allocation(whole_cpus or math.floor(cpus * 1000) / 1000, gpus, sum(slot_counts))


def _allocate_cpus(nodes: Nodes, job_count: int | None) -> Allocation:
    """One job a core is faster than threads, unless there are too few jobs or too little memory."""
    core_counts = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    if not core_counts:
        raise InputError("No node of the Ray cluster offers a CPU to train on.")
    capacity = sum(int(node.get("memory", 0) // MEMORY_BYTES_PER_JOB) for node in nodes if node.get("CPU"))
    max_slots = max(1, min(capacity, job_count or capacity))
    thread_count = min(max(1, sum(core_counts) // max_slots), min(core_counts))
    return Allocation(thread_count, 0, min(max_slots, sum(count // thread_count for count in core_counts)))
