"""Skipping the random initialization of a network whose weights are loaded afterwards."""

from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class SkipWeightInit(TorchFunctionMode):
    """Initialize weights to zero. Sampling random weights takes longer than loading the stored ones."""

    _RANDOM_INITIALIZERS = (
        nn.init.kaiming_uniform_,
        nn.init.uniform_,
        nn.init.normal_,
        Tensor.uniform_,
        Tensor.normal_,
    )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._RANDOM_INITIALIZERS:
            return nn.init.zeros_(args[0] if args else kwargs["tensor"])
        return func(*args, **kwargs or {})
