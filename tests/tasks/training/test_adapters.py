import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

from tasks.backbones.pretrained import download_weights
from tasks.recipe import Candidate, Recipe
from tasks.runtime.device import get_default_device
from tasks.training.adapters import attach_adapters
from tasks.training.runner import TrialRunner
from tasks.training.trial import Split
from tests.trials import run_trials


def test_merging_keeps_the_outputs_and_changes_the_weights_by_a_matrix_of_low_rank():
    generator = torch.Generator().manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 24), nn.GELU(), nn.Linear(24, 8))
    original = {name: value.clone() for name, value in model.state_dict().items()}
    inputs = torch.randn(5, 8, generator=generator)
    initial_outputs = model(inputs).detach()
    [adapter] = attach_adapters(model, rank=2)
    adapter.reset(generator)
    assert torch.equal(model(inputs), initial_outputs)
    adapter.up.data.normal_(generator=generator)
    adapted_outputs = model(inputs)
    adapter.merge()
    assert torch.allclose(model(inputs), adapted_outputs, atol=1e-5)
    assert torch.linalg.matrix_rank(model[0].weight - original["0.weight"], atol=1e-4) == 2


def test_a_backbone_without_linear_layers_is_refused():
    with pytest.raises(ValueError, match="adapter_rank=4 needs a backbone with linear layers"):
        attach_adapters(nn.Conv2d(3, 8, 3), rank=4)


def test_a_trial_changes_only_adapted_layers_and_ignores_its_fold_and_earlier_trials():
    recipe = Recipe(
        size=28, drop_stages=11, pooling="depths", adapter_rank=2, heads=("kernel_rbf",), epochs=2, batch=8
    )
    candidate = Candidate(colorization="rgb", backbone="dinov2", recipe=recipe, seed=0)
    pretrained = download_weights("dinov2")
    rows = np.arange(32)
    channels = np.random.default_rng(0).integers(0, 256, (32, 3, 28, 28), np.uint8)
    runner = TrialRunner(get_default_device())
    first, second = (
        run_trials(runner, candidate, [0], Split(labels, rows // 16, 2, rows), channels, pretrained)[0]
        for labels in (rows % 2, np.where(rows < 16, 0, rows % 2))
    )
    assert first.logits["kernel_rbf"] == pytest.approx(second.logits["kernel_rbf"], abs=1e-3)
    changed = {
        key.removeprefix("trunk.model.")
        for key, value in safetensors.numpy.load(first.weights).items()
        if key.startswith("trunk.model.blocks")
        and not np.array_equal(value, pretrained[key.removeprefix("trunk.model.")].astype(value.dtype))
    }
    assert changed == {"blocks.0.attn.qkv.weight", "blocks.0.mlp.fc1.weight"}
