"""Applying networks to batches of samples. A GPU holds one network at a time, and may be full."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import cache
from itertools import product

import torch
from torch import nn

from tasks.models.network import Network
from tasks.runtime.cuda_support import is_gpu_full
from tasks.runtime.device import map_in_threads, use_full_precision
from tasks.runtime.messages import logger
from tasks.runtime.resources import get_core_count

CPU = torch.device("cpu")
_MIN_BATCH_SIZE = 8  # With smaller batches, reading the weights dominates the time.

# The arguments are the index of a network, that network on some device, and the rows of a batch.
type BatchFunction[T] = Callable[[int, Network, slice], T]


def get_device(network: Network) -> torch.device:
    return network.linear.weight.device


def copy_to_device(network: Network, device: torch.device) -> Network:
    """Return `network` if it is on a device of that type, and otherwise a copy for inference.

    The original stays on the host, so the device's memory is freed with the copy, also after an error.
    """
    if get_device(network).type == device.type:
        return network
    tensors = {id(buffer): buffer.to(device) for buffer in network.buffers()}
    for parameter in network.parameters():
        tensors[id(parameter)] = nn.Parameter(parameter.to(device), requires_grad=False)
    # `train` clears any values that a backbone has cached from its weights.
    return deepcopy(network, tensors).train().eval()


def run_with_cpu_fallback[T](function: Callable[[torch.device], T], device: torch.device) -> T:
    """Return `function(device)`, or `function(CPU)` if that GPU is full."""
    try:
        return function(device)
    except RuntimeError as error:
        if device.type == "cpu" or not is_gpu_full(error):
            raise
    _log_fallback_once(device)
    return function(CPU)


@cache
def _log_fallback_once(device: torch.device) -> None:
    logger.info(f"Note: The GPU ({device}) is full or in exclusive use, so the CPU does its work.")


@use_full_precision()
def map_batches[T](
    function: BatchFunction[T],
    networks: Sequence[Network],
    sample_count: int,
    device: torch.device,
    on_progress: Callable[[float], None] = lambda _: None,
    batch_size: int | None = None,
) -> list[list[T]]:
    """Return the results of `function`, without gradients, for each network and its consecutive batches.

    `on_progress` is called after each batch with that batch's fraction of the total work.
    """

    def collect_results(device: torch.device) -> list[list[T]]:
        results: list[list[T]] = [[] for _ in networks]
        iter_results = _iter_cpu_results if device.type == "cpu" else _iter_gpu_results
        size = batch_size or networks[0].get_batch_size(device)
        for index, rows, result in iter_results(
            torch.no_grad()(function), networks, sample_count, size, device
        ):
            results[index].append(result)
            on_progress(len(range(sample_count)[rows]) / (sample_count * len(networks)))
        return results

    return run_with_cpu_fallback(collect_results, device)


def _iter_cpu_results[T](
    function: BatchFunction[T],
    networks: Sequence[Network],
    sample_count: int,
    batch_size: int,
    device: torch.device,
) -> Iterator[tuple[int, slice, T]]:
    """Run one batch on each core."""

    def run_job(job: tuple[int, slice]) -> tuple[int, slice, T]:
        index, rows = job
        return index, rows, function(index, copy_to_device(networks[index], device), rows)

    batch_size = min(batch_size, max(_MIN_BATCH_SIZE, -(-sample_count // get_core_count())))
    batches = [slice(start, start + batch_size) for start in range(0, sample_count, batch_size)]
    return map_in_threads(run_job, product(range(len(networks)), batches))


def _iter_gpu_results[T](
    function: BatchFunction[T],
    networks: Sequence[Network],
    sample_count: int,
    batch_size: int,
    device: torch.device,
) -> Iterator[tuple[int, slice, T]]:
    """Run one batch at a time, and halve `batch_size` whenever a batch does not fit."""
    batch_size = min(batch_size, sample_count)
    for index, host_network in enumerate(networks):
        network = copy_to_device(host_network, device)
        start = 0
        while start < sample_count:
            rows = slice(start, start + batch_size)
            try:
                result = function(index, network, rows)
            except RuntimeError as error:
                if batch_size == 1 or not is_gpu_full(error):
                    raise
                batch_size //= 2
            else:
                yield index, rows, result
                start = rows.stop
        del network  # Otherwise two networks are on the GPU while the next one is copied.
