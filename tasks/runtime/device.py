"""Device selection, numeric precision and transfers between host and device."""

import re
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tasks.runtime.cuda_support import find_cuda_problem
from tasks.runtime.errors import InputError
from tasks.runtime.resources import get_core_count

CUDA_CONTEXT_BYTES = 2**30  # Bytes that a process holds on a GPU beyond its tensors.


def get_default_device(gpu: bool = True) -> torch.device:
    """Return the CUDA device if `gpu` is set and PyTorch can use it, and otherwise the CPU."""
    return torch.device("cuda" if gpu and not find_cuda_problem() else "cpu")


def get_training_device(gpu: bool) -> torch.device:
    """Return the device of a trial. A trial that is allocated a GPU never falls back to the CPU."""
    return parse_device(get_gpu_type() if gpu else "cpu")


def get_gpu_type() -> str:
    return "mps" if torch.backends.mps.is_available() else "cuda"


def find_gpu_problem() -> str | None:
    """Return why a trial cannot run on this machine's GPU, or None if it can."""
    return find_cuda_problem() if get_gpu_type() == "cuda" else None


def parse_device(name: str) -> torch.device:
    """Return the device called `name`, or raise `InputError` if PyTorch cannot use it."""
    if name in ("cpu", get_gpu_type()) and name != "cuda":
        return torch.device(name)
    if not (match := re.fullmatch(r"cuda(?::(0|[1-9]\d*))?", name)):
        raise InputError(f"Unknown device {name!r}. Expected cpu, cuda, or cuda:INDEX such as cuda:1.")
    if problem := find_cuda_problem(int(match[1] or 0)):
        raise InputError(f"The device {name} cannot be used. {problem}")
    return torch.device(name)


def release_gpu_memory(device: torch.device) -> float:
    """Release cached GPU memory, and return the peak usage since the last call as a fraction of the total."""
    if device.type != "cuda":
        return 0.0
    peak_bytes = torch.cuda.max_memory_reserved() + CUDA_CONTEXT_BYTES
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return peak_bytes / torch.cuda.mem_get_info()[1]


def supports_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware has bfloat16 instructions. Emulation is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def use_mixed_precision(device: torch.device) -> torch.autocast:
    """Return a bfloat16 autocast context, enabled only with hardware support."""
    # A CUDA graph must record each cast, so none may come from the cache.
    return torch.autocast(device.type, torch.bfloat16, enabled=supports_bfloat16(device), cache_enabled=False)


@contextmanager
def use_full_precision() -> Generator[None]:
    """Disable TF32 in cuDNN, which by default rounds the inputs of a float32 convolution to 10 bits."""
    convolution_settings = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    original_precision = convolution_settings.fp32_precision
    convolution_settings.fp32_precision = "ieee"
    try:
        yield
    finally:
        convolution_settings.fp32_precision = original_precision


def map_in_threads[T, R](
    function: Callable[[T], R], batches: Iterable[T], thread_count: int | None = None
) -> Iterator[R]:
    """Yield `function(batch)` for each of `batches` in order, with one single-threaded call per core.

    Intra-op threads synchronize after every small operation, which is many times slower on a busy machine.
    """
    thread_count = thread_count or get_core_count()
    original_thread_count = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,)) as executor:
            yield from executor.map(function, batches, buffersize=4 * thread_count)
    finally:
        torch.set_num_threads(original_thread_count)


def as_tensor(array: NDArray[np.generic]) -> Tensor:
    """Return a tensor that shares memory with `array`. It may be read-only, so do not write to it."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(array)


def move_to_device_if_fits(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """Return `array` on `device` if it needs under 1/8 of the free GPU memory, and otherwise on the host."""
    fits = device.type == "cuda" and array.nbytes < torch.cuda.mem_get_info()[0] / 8
    return as_tensor(array).to(device) if fits else as_tensor(array)


def gather_rows(array: Tensor, rows: Tensor, device: torch.device) -> Tensor:
    """Return `array[rows]` on `device`. A copy from the host overlaps with the GPU's previous batch."""
    if device.type == "cuda" and not array.is_cuda:
        return array[rows].pin_memory().to(device, non_blocking=True)
    return array[rows].to(device)
