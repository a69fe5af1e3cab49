"""Whether the installed PyTorch can use this machine's NVIDIA GPUs, and the remedy if it cannot.

These checks only query the driver. They must create no CUDA context, which would take memory from the
workers, and lock them out of a GPU in exclusive mode.
"""

import re
import warnings

import torch

_INSTALL_PAGE = "https://pytorch.org/get-started/locally"
_MINIMUM_DRIVERS = {"12": 525, "13": 580}  # By CUDA major version.
# Only PyTorch's allocator raises OutOfMemoryError. A context, cuBLAS and cuDNN allocate their own memory.
_FULL_GPU_MESSAGES = re.compile(
    r"out of memory|busy or unavailable|unable to find an engine"
    r"|_STATUS_(\w*ALLOC|NOT_INITIALIZED|INTERNAL_ERROR)"
)


def find_cuda_problem(index: int | None = None) -> str | None:
    """Return the cause and the remedy, or None if the GPU at `index` (by default, every GPU) is usable."""
    if not torch.backends.cuda.is_built():
        return f"PyTorch {torch.__version__} is built without CUDA. Install a CUDA build: {_INSTALL_PAGE}"
    try:
        # The warnings repeat what is returned here.
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except RuntimeError as error:
        return _format_initialization_error(error)
    except torch.cuda.DeferredCudaCallError as error:
        return (
            f"CUDA does not start: {_get_first_sentence(error.__cause__ or error)}. "
            "Check that CUDA_VISIBLE_DEVICES names only GPUs that `nvidia-smi -L` lists."
        )
    device_count = torch.cuda.device_count()
    if index is not None and index >= device_count:
        return f"The highest GPU index is {device_count - 1}."
    indices = range(device_count) if index is None else [index]
    return next(filter(None, map(_find_kernel_problem, indices)), None)


def has_nvidia_gpu() -> bool:
    """Return whether the driver lists a GPU. The count comes from NVML, so it works where CUDA does not."""
    return torch.cuda.device_count() > 0


def is_gpu_full(error: BaseException) -> bool:
    """Return whether `error` says that the GPU has too little free memory, or belongs to another process."""
    return isinstance(error, RuntimeError) and bool(_FULL_GPU_MESSAGES.search(str(error)))


def _get_first_sentence(error: BaseException) -> str:
    return re.split(r"\.\s|\n", str(error))[0].rstrip(".")


def _format_initialization_error(error: RuntimeError) -> str:
    cause = _get_first_sentence(error)
    driver = _MINIMUM_DRIVERS.get(str(torch.version.cuda).partition(".")[0])
    return (
        f"CUDA does not start: {cause}. PyTorch {torch.__version__} needs an NVIDIA driver"
        f"{f' of version {driver} or later' if driver else ''}. Update the driver (nvidia-smi shows its "
        f"version), or install a PyTorch build for an older CUDA: {_INSTALL_PAGE}"
    )


def _find_kernel_problem(index: int) -> str | None:
    """Machine code (sm) runs on later minor capabilities, and PTX (compute) on all later capabilities."""
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    capability = torch.cuda.get_device_capability(index)
    if not targets or any(  # ROCm builds list no such targets.
        (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in targets
    ):
        return None
    return (
        f"PyTorch {torch.__version__} has no CUDA kernels for GPU {index}, "
        f"{torch.cuda.get_device_name(index)} (compute capability {capability[0]}.{capability[1]}). "
        f"Install a build that supports it ({_INSTALL_PAGE}), or exclude it with CUDA_VISIBLE_DEVICES."
    )
