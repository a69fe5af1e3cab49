import pytest

from search.execution.allocation import choose_allocation
from search.jobs import Allocation
from tasks.runtime.errors import InputError

GB = 2**30
LAPTOP = {"CPU": 8, "memory": 32 * GB}


@pytest.mark.parametrize(
    ("nodes", "gpus", "job_count", "allocation"),
    [
        ([LAPTOP], None, 100, Allocation(1, 0, 8)),
        ([LAPTOP], None, 4, Allocation(2, 0, 4)),
        ([LAPTOP | {"memory": 5 * GB}], None, None, Allocation(4, 0, 2)),
        ([LAPTOP | {"GPU": 1}], 0, 100, Allocation(1, 0, 8)),
        ([LAPTOP | {"GPU": 2}], 0.25, 100, Allocation(1, 0.25, 8)),
        ([LAPTOP | {"GPU": 4}], None, 4, Allocation(2, 1, 4)),
        ([LAPTOP | {"GPU": 4}], None, 5, Allocation(1, 0.5, 8)),
        ([{"CPU": 2, "GPU": 1}], 0.25, 100, Allocation(0.5, 0.25, 4)),
        ([{"memory": GB}, LAPTOP | {"GPU": 1}, LAPTOP | {"GPU": 1}], 0.3, 100, Allocation(2, 0.3, 6)),
    ],
)
def test_the_allocation_fills_the_hardware(nodes, gpus, job_count, allocation):
    assert choose_allocation(nodes, gpus, job_count) == allocation


def test_an_allocation_that_no_node_can_give_is_an_error():
    with pytest.raises(InputError, match="needs a GPU, and no node has one"):
        choose_allocation([LAPTOP], 0.25, 4)
    with pytest.raises(InputError, match="offers a CPU"):
        choose_allocation([{"memory": GB}], None, 4)
