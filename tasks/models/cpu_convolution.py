"""A convolution that avoids PyTorch's slow CPU kernels."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class CpuConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        is_bfloat16 = torch.is_autocast_enabled("cpu")
        if input.device.type != "cpu" or not (is_bfloat16 or self.training):
            return super().forward(input)
        kernel_size = self.kernel_size[0]
        stride = self.stride[0]
        width = input.shape[-1]
        if self.groups == 1 and width <= (3 if is_bfloat16 else 2) * stride:
            return self._convolve_by_matmul(input)
        # For these depthwise shapes, the gradient has no fast kernel and takes up to ten times as long.
        if (
            self.groups > 1
            and is_bfloat16
            and torch.is_grad_enabled()
            and (stride > 1 or kernel_size > 3 or width < 4)
        ):
            with torch.autocast("cpu", enabled=False):
                return super().forward(input.float()).to(input.dtype)
        return super().forward(input)

    def _convolve_by_matmul(self, input: Tensor) -> Tensor:
        """Compute the convolution as a matrix product.

        On a feature map of a few pixels, the native kernel spends most of its time reordering the weights.
        """
        kernel_size = self.kernel_size[0]
        stride = self.stride[0]
        padding = int(self.padding[0])
        padded = functional.pad(input.permute(0, 2, 3, 1), (0, 0, *[padding] * 4))
        row_count = padded.shape[1] - kernel_size + 1
        column_count = padded.shape[2] - kernel_size + 1
        shifted_inputs = [
            padded[:, row : row + row_count : stride, column : column + column_count : stride]
            for row in range(kernel_size)
            for column in range(kernel_size)
        ]
        weight = self.weight.permute(0, 2, 3, 1).flatten(1)
        return functional.linear(torch.cat(shifted_inputs, 3), weight, self.bias).permute(0, 3, 1, 2)


def replace_convolutions(model: nn.Module) -> None:
    """Convert each square, zero-padded, undilated `Conv2d` in `model` to a `CpuConv2d`, in place."""
    for layer in model.modules():
        if (
            type(layer) is nn.Conv2d
            and (layer.padding_mode, layer.dilation) == ("zeros", (1, 1))
            and all(len(set(pair)) == 1 for pair in (layer.kernel_size, layer.stride, layer.padding))
        ):
            layer.__class__ = CpuConv2d
