"""A CUDA device on the CPU, for tests. `install_gpu` changes the whole process, so call it in a subprocess.

A tensor is on the device if its storage is registered with it. A function mode reports such tensors as
cuda:0, and raises where CUDA does: for mixed devices, a generator of another device, conversion to NumPy,
exhausted memory, and a transfer or synchronization during graph capture. A graph replays its recorded
operations on the recorded buffers. Kernels, cuDNN, streams and speed are not simulated.
"""

import threading
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA = torch.device("cuda", 0)
CPU = torch.device("cpu")

_SYNCHRONIZING = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique"}
_SYNCHRONIZING |= {"masked_select", "bincount", "equal", "allclose"}
_METADATA_ONLY = {"__set__", "_has_compatible_shallow_copy_type", "_parse_to", "view_as", "expand_as"}


def _list_tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _get_storage(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


class SimulatedGpu:
    def __init__(self):
        self.allocated_bytes = 0
        self.thread_state = threading.local()
        self._storages = weakref.WeakSet()
        self._lock = threading.RLock()
        self.reset()

    def reset(self):
        """Remove the limits, and restart the statistics."""
        self.capacity_bytes = 2**34
        self.context_error = None  # The message with which creating the context fails.
        self.has_context = False
        self.peak_bytes = self.allocated_bytes
        self.replay_count = 0

    @property
    def is_capturing(self):
        return getattr(self.thread_state, "is_capturing", False)

    def holds(self, tensor):
        return _get_storage(tensor) in self._storages

    def create_context(self):
        if self.context_error:
            raise torch.AcceleratorError(f"CUDA error: {self.context_error}")
        self.has_context = True

    def allocate(self, tensor):
        self.create_context()
        storage = _get_storage(tensor)
        with self._lock:
            if storage in self._storages:
                return
            if self.allocated_bytes + storage.nbytes() > self.capacity_bytes:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {storage.nbytes()} B.")
            self._storages.add(storage)
            self._add_bytes(storage.nbytes())
            weakref.finalize(storage, self._add_bytes, -storage.nbytes())

    def _add_bytes(self, byte_count):
        with self._lock:
            self.allocated_bytes += byte_count
            self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)

    def get_memory_info(self, _device=None):
        self.create_context()
        return self.capacity_bytes - self.allocated_bytes, self.capacity_bytes

    def create_stream(self, _device=None):
        self.create_context()
        return SimpleNamespace(wait_stream=lambda _: None, synchronize=self.synchronize)

    def synchronize(self, _device=None):
        self.create_context()
        if self.is_capturing:
            raise torch.AcceleratorError("CUDA error: operation not permitted when stream is capturing")


class _DeviceRules(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = func.__name__
        if name == "__get__" and (attribute := func.__self__.__name__) in ("device", "is_cuda", "is_cpu"):
            if self._gpu.holds(args[0]):
                return {"device": CUDA, "is_cuda": True, "is_cpu": False}[attribute]
        elif name in ("to", "cpu", "cuda", "type_as"):
            return self._convert(name, *args, **kwargs)
        elif name == "pin_memory":
            self._gpu.create_context()
            return args[0].clone()
        elif name in ("numpy", "__array__") and self._gpu.holds(args[0]):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        elif name not in _METADATA_ONLY:
            return self._call(func, name, args, kwargs)
        return func(*args, **kwargs)

    def _convert(self, name, tensor, *args, copy=False, **kwargs):
        is_on_gpu = self._gpu.holds(tensor)
        memory_format = kwargs.pop("memory_format", torch.preserve_format)
        if args and isinstance(args[0], Tensor):
            device, dtype = CUDA if self._gpu.holds(args[0]) else CPU, args[0].dtype
        elif name == "to":
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        else:
            device, dtype = torch.device(name), None
        to_gpu = device.type == "cuda" if device else is_on_gpu
        if to_gpu != is_on_gpu:
            self._gpu.synchronize()
        result = tensor.to(
            CPU if to_gpu else device, dtype, copy=copy or to_gpu != is_on_gpu, memory_format=memory_format
        )
        if to_gpu:
            self._gpu.allocate(result)
        return result

    def _call(self, func, name, args, kwargs):
        tensors = _list_tensors((args[:1] if name == "__deepcopy__" else args, kwargs))
        host_tensors = [tensor for tensor in tensors if not self._gpu.holds(tensor)]
        has_gpu_input = len(host_tensors) < len(tensors)
        on_gpu = has_gpu_input
        if kwargs.get("device") is not None:
            on_gpu = torch.device(kwargs["device"]).type == "cuda"
            if name in ("tensor", "as_tensor", "asarray") and on_gpu != has_gpu_input:
                self._gpu.synchronize()
                return self._convert("to", func(*args, **kwargs | {"device": CPU}), kwargs["device"])
            if on_gpu:
                kwargs["device"] = CPU
        elif has_gpu_input:
            self._check_inputs(name, args, kwargs, host_tensors)
        if (generator := kwargs.get("generator")) and (generator.device.type == "cuda") != on_gpu:
            raise RuntimeError(f"{name}: Expected another device type for generator than {generator.device}")
        result = func(*args, **kwargs)
        if on_gpu:
            host_storages = list(map(_get_storage, host_tensors))
            for tensor in _list_tensors(result):
                if _get_storage(tensor) not in host_storages:
                    self._gpu.allocate(tensor)
        return result

    def _check_inputs(self, name, args, kwargs, host_tensors):
        """Check a call that has an input on the GPU. A host scalar may accompany it."""
        mismatches = [tensor for tensor in host_tensors if tensor.dim()]
        synchronizes = name in _SYNCHRONIZING or bool(mismatches)
        if name in ("__getitem__", "__setitem__"):
            indices = _list_tensors(args[1])
            synchronizes |= isinstance(args[1], list) or any(index.dtype == torch.bool for index in indices)
            if not any(index.dim() for index in indices):
                mismatches = []  # Assigning to a slice is a copy.
            elif self._gpu.holds(args[0]):
                mismatches = [
                    tensor for tensor in mismatches if all(tensor is not index for index in indices)
                ]
        if mismatches and name != "copy_":
            raise RuntimeError(f"{name}: Expected all tensors to be on the same device, found cuda:0 and cpu")
        if name == "linalg_lstsq" and kwargs.get("driver") not in (None, "gels"):
            raise RuntimeError("torch.linalg.lstsq: `driver` other than `gels` is not supported on CUDA")
        if synchronizes:
            self._gpu.synchronize()


class _Graph(TorchDispatchMode):
    """Records operators below autograd, so a replay includes the backward pass and runs no Python code."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu
        self._operations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view and torch.Tag.inplace_view not in func.tags and func.namespace == "aten":
            # An alias keeps its present shape if the tensor is reshaped in place later.
            self._operations.append((func, *tree_map_only(Tensor, Tensor.detach, (args, kwargs, result))))
        return result

    @contextmanager
    def capture(self):
        self._gpu.thread_state.is_capturing = True
        try:
            with self:
                yield
        finally:
            self._gpu.thread_state.is_capturing = False

    def replay(self):
        self._gpu.replay_count += 1
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for func, args, kwargs, outputs in self._operations:
                results = _list_tensors(func(*args, **kwargs or {}))
                for output, result in zip(_list_tensors(outputs), results, strict=True):
                    if output.untyped_storage() is not result.untyped_storage():
                        output.copy_(result)


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator._device = torch.device(device)
        return generator

    @property
    def device(self):
        return self._device


class _Autocast(torch.autocast):
    """Unlike CUDA's, this also applies to host tensors, as on a CPU that has bfloat16 instructions."""

    def __init__(self, device_type, *args, **kwargs):
        super().__init__("cpu", *args, **kwargs)


def install_gpu():
    """Give this process one GPU, in this thread and in every later one, and return it."""
    gpu = SimulatedGpu()
    cuda_functions = {
        "init": lambda: None,
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_arch_list": lambda: ["sm_90"],
        "get_device_capability": lambda _=None: (9, 0),
        "get_device_name": lambda _=None: "Simulated GPU",
        "is_bf16_supported": lambda **_: True,
        "empty_cache": lambda: None,
        "mem_get_info": gpu.get_memory_info,
        "memory_allocated": lambda _=None: gpu.allocated_bytes,
        "max_memory_reserved": lambda _=None: gpu.peak_bytes,
        "reset_peak_memory_stats": lambda _=None: setattr(gpu, "peak_bytes", gpu.allocated_bytes),
        "synchronize": gpu.synchronize,
        "Stream": gpu.create_stream,
        "current_stream": gpu.create_stream,
        "stream": nullcontext,
        "CUDAGraph": lambda: _Graph(gpu),
        "graph": lambda graph, **_: graph.capture(),
        "is_current_stream_capturing": lambda: gpu.is_capturing,
    }
    vars(torch.cuda).update(cuda_functions)
    torch.backends.cuda.is_built = lambda: True
    torch.accelerator.current_accelerator = lambda **_: None  # Optimizers would ask the driver for a stream.
    torch.Generator = _Generator
    torch.autocast = _Autocast

    # Fused optimizers group their tensors in C++, which sees the real device.
    group_tensors = torch._C._group_tensors_by_device_and_dtype
    torch._C._group_tensors_by_device_and_dtype = lambda *args: {
        (group[0][0][0].device, dtype): group for (_, dtype), group in group_tensors(*args).items()
    }

    run_thread = threading.Thread.run

    def run_with_rules(thread):
        with _DeviceRules(gpu):
            run_thread(thread)

    threading.Thread.run = run_with_rules
    _DeviceRules(gpu).__enter__()
    return gpu
