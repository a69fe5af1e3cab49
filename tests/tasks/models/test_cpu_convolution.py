import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tasks.models.cpu_convolution import CpuConv2d, replace_convolutions


@pytest.mark.parametrize("use_bfloat16", [True, False])
@given(
    st.sampled_from([1, 3, 7]), st.integers(1, 2), st.integers(1, 7), st.sampled_from([1, 8]), st.booleans()
)
def test_outputs_and_gradients_equal_those_of_conv2d(use_bfloat16, kernel_size, stride, size, groups, bias):
    torch.manual_seed(0)
    reference = torch.nn.Conv2d(8, 8, kernel_size, stride, kernel_size // 2, groups=groups, bias=bias)
    optimized = copy.deepcopy(reference).to(memory_format=torch.channels_last)
    replace_convolutions(optimized)
    assert isinstance(optimized, CpuConv2d)
    results = []
    for layer in reference, optimized:
        inputs = torch.randn(4, 8, size, size, generator=torch.Generator().manual_seed(1), requires_grad=True)
        with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16 and layer is optimized):
            outputs = layer(inputs).float()
        outputs.square().sum().backward()
        results.append([outputs, inputs.grad, layer.weight.grad])
    for expected, actual in zip(*results, strict=True):
        assert actual.shape == expected.shape
        assert (actual - expected).norm() < (0.02 if use_bfloat16 else 1e-5) * expected.norm()
