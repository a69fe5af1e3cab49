"""Mapping a function over many files, on every core available to this process."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from itertools import batched

from tasks.runtime.errors import InputError
from tasks.runtime.progress import track_progress
from tasks.runtime.resources import get_core_count

_PROBE_SECONDS = 0.2
_WORKER_START_SECONDS = 0.5
_BATCH_SECONDS = 0.1
_FEEDER_TIMEOUT_SECONDS = 1


def map_in_processes[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Yield `function(item)` in order, starting workers only if they save more than their startup time.

    The first items give the estimate. Workers are processes, because decoding a small image spends most of
    its time in Python.
    """
    start_time = time.perf_counter()
    saved_fraction = 1 - 1 / get_core_count()
    for completed_count, item in enumerate(items, 1):
        yield function(item)
        elapsed = time.perf_counter() - start_time
        item_seconds = elapsed / completed_count
        remaining_count = len(items) - completed_count
        if (
            elapsed > _PROBE_SECONDS
            and item_seconds * remaining_count * saved_fraction > _WORKER_START_SECONDS
        ):
            yield from _map_in_workers(
                function, items[completed_count:], max(1, int(_BATCH_SECONDS / item_seconds))
            )
            return


def _map_in_workers[T, R](function: Callable[[T], R], items: Sequence[T], batch_size: int) -> Iterator[R]:
    # Unlike the standard library's, loky's workers do not run the caller's script again.
    from loky import ProcessPoolExecutor

    executor = ProcessPoolExecutor(get_core_count(), initializer=_initialize_worker, initargs=(os.getpid(),))
    call_queue = executor._call_queue
    try:
        # `executor.map` cancels its futures when interrupted, and loky's shutdown then prints a traceback.
        batches = batched(items, batch_size, strict=False)
        futures = deque(executor.submit(_map_batch, function, batch) for batch in batches)
        results = (result for _ in range(len(futures)) for result in futures.popleft().result())
        with track_progress() as report_progress:
            for completed, result in enumerate(results, 1):
                report_progress("Reading", completed, len(items))
                yield result
    except BrokenExecutor:
        raise InputError(
            "A worker process died while reading images, probably because it ran out of memory. "
            "Downscale the images, or set PYTHON_CPU_COUNT to fewer cores."
        ) from None
    finally:
        executor.shutdown(kill_workers=True)
        # loky does not join this daemon thread, which releases the queue's semaphores as it ends. If the
        # process exits during that release, loky's resource tracker prints a warning about a leak.
        if feeder_thread := call_queue._thread:
            feeder_thread.join(_FEEDER_TIMEOUT_SECONDS)


def _map_batch[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    return list(map(function, items))


def _initialize_worker(parent_pid: int) -> None:
    """Ignore SIGINT, which the parent handles, and exit when the parent exits or is killed."""

    def exit_with_parent() -> None:
        import psutil

        # On Windows, getppid keeps returning the id of a parent that has exited.
        while os.getppid() == parent_pid and psutil.pid_exists(parent_pid):
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
