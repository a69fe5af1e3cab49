"""Random numbers from a trial's own generator, for layers that take no `generator` argument."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_RANDOM_FUNCTIONS = frozenset(
    {
        torch.rand,
        torch.randn,
        Tensor.bernoulli_,
        Tensor.normal_,
        Tensor.uniform_,
        nn.init.kaiming_uniform_,
        nn.init.uniform_,
    }
)


class UseGenerator(TorchFunctionMode):
    """Draw dropout masks, stochastic depth and initial weights from `generator`, in this thread only."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _RANDOM_FUNCTIONS:
            kwargs |= {"generator": self._generator}
        elif func is nn.functional.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            keep_probability = 1 - kwargs["p"]
            mask = torch.empty_like(args[0]).bernoulli_(keep_probability, generator=self._generator)
            return args[0] * mask.div_(keep_probability)
        return func(*args, **kwargs)
