"""Fusion of a batch norm into the preceding convolution. In inference it is only a scale and a shift."""

from collections import Counter
from typing import Any

import torch
from timm.layers.conv2d_same import Conv2dSame
from timm.layers.norm_act import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from tasks.models.cpu_convolution import CpuConv2d

# Matched by exact type, because a subclass may change the computation, as weight standardization does.
_CONVOLUTION_TYPES = nn.Conv2d, CpuConv2d, Conv2dSame
_NORM_TYPES = nn.BatchNorm2d, BatchNormAct2d


def find_fusable_pairs(model: nn.Module, example: Tensor) -> list[tuple[str, str]]:
    """Return the names of each (convolution, batch norm) pair where only the norm consumes the convolution.

    The pairs come from the autograd graph of one forward pass, so no backbone needs a specific rule.
    """
    names = {
        layer: name
        for name, layer in model.named_modules()
        if type(layer) in (*_CONVOLUTION_TYPES, *_NORM_TYPES)
    }
    convolutions_by_node: dict[object, nn.Module] = {}
    norm_inputs: list[tuple[object, nn.Module]] = []
    call_counts: Counter[nn.Module] = Counter()

    def record_call(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        call_counts[layer] += 1
        if type(layer) in _CONVOLUTION_TYPES:
            convolutions_by_node[output.grad_fn] = layer
        elif layer.running_mean is not None:
            norm_inputs.append((inputs[0].grad_fn, layer))

    hooks = [layer.register_forward_hook(record_call) for layer in names]
    with torch.enable_grad():
        consumer_counts = _count_consumers(model(example).grad_fn)
    for hook in hooks:
        hook.remove()
    return [
        (names[convolutions_by_node[node]], names[norm])
        for node, norm in norm_inputs
        if node in convolutions_by_node
        and consumer_counts[node] == call_counts[convolutions_by_node[node]] == call_counts[norm] == 1
    ]


def _count_consumers(output_node: Any) -> Counter[object]:
    """Return the number of consumers of each node in the autograd graph that ends at `output_node`."""
    counts: Counter[object] = Counter()
    pending = [output_node] if output_node else []
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None:
                counts[node] += 1
                pending += [node] if counts[node] == 1 else []
    return counts


def fuse_batch_norms(model: nn.Module, pairs: list[tuple[str, str]]) -> None:
    for convolution_name, norm_name in pairs:
        convolution: Any = model.get_submodule(convolution_name)
        norm: Any = model.get_submodule(norm_name)
        convolution.weight, convolution.bias = fuse_conv_bn_weights(
            convolution.weight,
            convolution.bias,
            norm.running_mean,
            norm.running_var,
            norm.eps,
            norm.weight,
            norm.bias,
        )
        model.set_submodule(norm_name, getattr(norm, "act", nn.Identity()))
