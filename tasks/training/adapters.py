"""Low-rank adaptation (Hu et al., 2022): training small updates of a backbone instead of its weights."""

import torch
from torch import nn


class Adapter(nn.Module):
    """Adds a trainable product of two thin matrices to the output of a linear layer."""

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self._weight = layer.weight.detach()
        self.down = nn.Parameter(torch.eye(rank, layer.in_features, device=self._weight.device))
        self.up = nn.Parameter(self._weight.new_zeros(layer.out_features, rank))
        layer.register_forward_hook(lambda _, inputs, output: output + inputs[0] @ self.down.T @ self.up.T)

    @torch.no_grad()
    def reset(self, generator: torch.Generator) -> None:
        self.down.normal_(std=self.down.shape[1] ** -0.5, generator=generator)
        self.up.zero_()

    @torch.no_grad()
    def merge(self) -> None:
        """Move the update into the layer's weights, so that a stored network needs no adapter."""
        self._weight.addmm_(self.up, self.down)
        self.up.zero_()


def attach_adapters(backbone: nn.Module, rank: int) -> list[Adapter]:
    """Freeze `backbone`, and adapt each linear layer that widens its input, such as `qkv` and `fc1`."""
    layers = [
        layer
        for layer in backbone.modules()
        if isinstance(layer, nn.Linear) and layer.out_features > layer.in_features
    ]
    if not layers:
        raise ValueError(
            f"adapter_rank={rank} needs a backbone with linear layers, such as dinov2 or convnext. "
            "Set adapter_rank=0."
        )
    backbone.requires_grad_(False)
    return [Adapter(layer, rank) for layer in layers]
