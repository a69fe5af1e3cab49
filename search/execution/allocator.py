"""Adapting the allocation during a run, to nodes that join or leave and to the measured usage."""

from collections import deque
from collections.abc import Hashable
from dataclasses import replace

from search.execution.allocation import INITIAL_GPU_FRACTION, choose_allocation, get_default_gpu_fraction
from search.execution.base import Nodes
from search.jobs import Allocation, Job, Usage
from tasks.runtime.errors import InputError

GPU_FRACTIONS = 0.25, 0.5, 1.0
MAX_MEMORY_UTILIZATION = 0.9  # Of a job's fraction of the GPU's memory.
MEASUREMENT_SECONDS = 120  # A new fraction needs new workers, whose start-up a shorter run does not recover.


class ResourceAllocator:
    def __init__(self, nodes: Nodes, gpus_per_trial: float | None, job_count: int | None) -> None:
        self.allocation = choose_allocation(nodes, gpus_per_trial, job_count)
        self._nodes = nodes
        self._gpus_per_trial = gpus_per_trial
        self._job_count = job_count
        self._memory_peaks: deque[float] = deque([0.0], maxlen=16)
        self._total_usage = Usage(0)
        self._increased_allocations: dict[Hashable, Allocation] = {}

    def update_nodes(self, nodes: Nodes) -> None:
        self._nodes = nodes
        gpus = self._gpus_per_trial
        if gpus is None:
            gpus = get_default_gpu_fraction(nodes, self._job_count, self._estimate_gpu_fraction())
        try:
            self.allocation = choose_allocation(nodes, gpus, self._job_count)
        except InputError:  # The last node has left. Jobs wait for an equivalent one.
            self.allocation = replace(self.allocation, slot_count=0)

    def record_usage(self, usage: Usage) -> None:
        if usage.gpu_memory:
            self._memory_peaks.append(usage.gpu_memory)
            # Only at the initial fraction: with more jobs on a GPU, each one's training takes longer.
            if usage.training_seconds and self._total_usage.seconds < MEASUREMENT_SECONDS:
                self._total_usage = Usage(*map(sum, zip(self._total_usage, usage, strict=True)))
            self.update_nodes(self._nodes)

    def get_allocation(self, job: Job) -> Allocation:
        increased = self._increased_allocations.get(_get_memory_key(job), self.allocation)
        return max(self.allocation, increased, key=_get_size)

    def increase_allocation(self, job: Job, failed: Allocation) -> bool:
        """Double the allocation of jobs like one that ran out of memory. Return False if it is maximal."""
        if failed.gpus:
            larger = replace(failed, gpus=min(1, 2 * failed.gpus))
        else:
            max_cpus = min((node["CPU"] for node in self._nodes if node.get("CPU")), default=0)
            larger = replace(failed, cpus=max(failed.cpus, min(max_cpus, 2 * failed.cpus)))
        self._increased_allocations[_get_memory_key(job)] = max(
            larger, self.get_allocation(job), key=_get_size
        )
        return larger != failed

    def _estimate_gpu_fraction(self) -> float:
        seconds, training_seconds, _ = self._total_usage
        is_mostly_idle = seconds >= MEASUREMENT_SECONDS and training_seconds < seconds / 2
        minimum = max(
            GPU_FRACTIONS[0] if is_mostly_idle else INITIAL_GPU_FRACTION,
            max(self._memory_peaks) / MAX_MEMORY_UTILIZATION,
        )
        return next((fraction for fraction in GPU_FRACTIONS if fraction >= minimum), 1.0)


def _get_memory_key(job: Job) -> Hashable:
    recipe = job.candidate.recipe
    return job.kind, job.candidate.backbone, recipe.input_size, recipe.batch


def _get_size(allocation: Allocation) -> tuple[float, float]:
    return allocation.gpus, allocation.cpus
