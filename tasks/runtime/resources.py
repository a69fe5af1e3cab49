"""The cores and memory available to this process, which SLURM or a container may limit."""

import os
from functools import cache


def get_core_count() -> int:
    available_count = min(os.process_cpu_count() or 1, _read_cpu_quota())
    slurm_count = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE")
    return min(available_count, int(slurm_count or available_count))


@cache
def _read_cpu_quota() -> int:
    """Return the core count that the control group allows, as set by `docker --cpus`."""
    import loky

    return int(loky.cpu_count())


def get_memory_limit() -> int | None:
    """Return SLURM's memory limit in bytes, or None if there is none."""
    node_mebibytes = int(os.environ.get("SLURM_MEM_PER_NODE", 0))
    core_mebibytes = int(os.environ.get("SLURM_MEM_PER_CPU", 0))
    return (node_mebibytes or core_mebibytes * get_core_count()) * 2**20 or None
