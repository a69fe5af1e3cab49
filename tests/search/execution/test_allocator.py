import pytest

from search.execution.allocator import ResourceAllocator
from search.jobs import Allocation, FineTuneJob, Usage
from tasks.recipe import Candidate, Recipe

GPUS = {"CPU": 8, "GPU": 2, "memory": 2**36}


def create_job(size):
    return FineTuneJob(
        Candidate(colorization="rgb", backbone="resnet18", recipe=Recipe(size=size), seed=0), 0
    )


@pytest.mark.parametrize(
    ("usage", "gpus"),
    [
        (Usage(200, 20, 0.05), 0.25),
        (Usage(20, 2, 0.05), 0.5),
        (Usage(200, 190, 0.05), 0.5),
        (Usage(200, 20, 0.3), 0.5),
        (Usage(2, 1, 0.48), 1),
        (Usage(2, 1, 0.99), 1),
    ],
)
def test_the_default_allocation_follows_measured_memory_and_idleness(usage, gpus):
    default, explicit = ResourceAllocator([GPUS], None, None), ResourceAllocator([GPUS], 0.1, None)
    for allocator in default, explicit:
        allocator.record_usage(usage)
    assert (default.allocation.gpus, default.allocation.slot_count) == (gpus, 2 / gpus)
    assert explicit.allocation.gpus == 0.1


def test_the_slots_follow_the_nodes():
    allocator = ResourceAllocator([GPUS], None, None)
    allocator.update_nodes([GPUS] * 3)
    assert allocator.allocation == Allocation(2, 0.5, 12)
    allocator.update_nodes([{"memory": 2**36}])
    assert allocator.allocation == Allocation(2, 0.5, 0)


@pytest.mark.parametrize(
    ("gpus", "expected"), [(0.3, ["0.6 GPU", "1 GPU"]), (0, ["2 CPU", "4 CPU", "8 CPU"])]
)
def test_only_jobs_like_one_that_ran_out_of_memory_get_more_until_there_is_no_more(gpus, expected):
    allocator, allocations = ResourceAllocator([GPUS], gpus, None), []
    while allocator.increase_allocation(create_job(224), allocator.get_allocation(create_job(224))):
        allocations.append(str(allocator.get_allocation(create_job(224))))
    assert allocations == expected
    assert allocator.get_allocation(create_job(64)) == allocator.allocation
