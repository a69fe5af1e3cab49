import pytest
import timm
import torch
from torch import nn

from tasks.inference.conv_bn_fusion import find_fusable_pairs, fuse_batch_norms


class BranchingModel(nn.Module):
    """Apart from `fusable`, each convolution has a second consumer, a mutated output or two calls."""

    def __init__(self):
        super().__init__()
        self.fusable = nn.Conv2d(3, 3, 1)
        self.branched = nn.Conv2d(3, 3, 1)
        self.mutated = nn.Conv2d(3, 3, 1)
        self.reused = nn.Conv2d(3, 3, 1)
        self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(4))

    def forward(self, features):
        features = self.branched(self.norms[0](self.fusable(features)))
        features = 2 * features + self.norms[1](features)
        features = self.norms[2](self.mutated(features).relu_())
        return self.reused(self.norms[3](self.reused(features)))


def test_a_norm_is_paired_only_if_it_is_the_sole_consumer():
    assert find_fusable_pairs(BranchingModel().eval(), torch.zeros(1, 3, 4, 4)) == [("fusable", "norms.0")]


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet"])
def test_fusion_removes_every_norm_and_preserves_the_output(name):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=0).eval()
    images = torch.randn(2, 3, 32, 32)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for values in layer.weight, layer.bias, layer.running_mean, layer.running_var:
                nn.init.uniform_(values, 0.5, 1.5)
    expected = model(images)
    fuse_batch_norms(model, find_fusable_pairs(model, images))
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())
    torch.testing.assert_close(model(images), expected, rtol=1e-4, atol=1e-4)
