from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tasks.runtime.device import map_in_threads


@pytest.fixture
def thread_count():
    """Set a thread count that differs from that of the worker threads, which is 1."""
    original_count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield 3
    torch.set_num_threads(original_count)


def test_map_in_threads_preserves_the_global_random_state_and_thread_count(thread_count):
    random_state = torch.get_rng_state()
    for worker_thread_count in map_in_threads(lambda _: torch.get_num_threads(), range(4)):
        assert worker_thread_count == 1
        assert torch.get_num_threads() == thread_count
    assert torch.get_num_threads() == thread_count
    assert torch.equal(torch.get_rng_state(), random_state)
    # A new thread takes its count from a process-wide value, which the workers also set.
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(torch.get_num_threads).result() == thread_count


def test_map_in_threads_restores_the_thread_count_after_an_error(thread_count):
    with pytest.raises(ZeroDivisionError):
        list(map_in_threads(lambda divisor: 1 / divisor, [1, 0]))
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(torch.get_num_threads).result() == thread_count
