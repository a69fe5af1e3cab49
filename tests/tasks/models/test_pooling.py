import numpy as np
import pytest
import torch
from PIL import Image

from tasks.backbones.pretrained import download_weights
from tasks.models.backbone import Backbone
from tasks.models.pooling import pool_depths, select_stages
from tasks.recipe import Recipe


@pytest.mark.parametrize(
    ("stage_count", "expected"), [(12, [2, 5, 8, 11]), (24, [5, 11, 17, 23]), (5, [1, 2, 3, 4]), (2, [0, 1])]
)
def test_four_stages_are_spaced_evenly_up_to_the_last(stage_count, expected):
    assert select_stages(stage_count) == expected


def test_the_outlier_block_keeps_one_deviating_position_that_the_mean_dilutes():
    maps = 0.1 * torch.randn(1, 8, 16, 16, generator=torch.Generator().manual_seed(0))
    maps[0, :, 3, 5] = 2
    blocks = dict(pool_depths(torch.zeros(1, 3, 4, 4), [maps], []))
    assert blocks["outlier"][0].tolist() == pytest.approx([2] * 8, abs=1e-3)
    assert blocks["final"].abs().max() < 0.05


def test_the_final_block_of_a_transformer_is_its_usual_output():
    weights = download_weights("dinov2")
    images = 255 * torch.rand(2, 3, 28, 28, generator=torch.Generator().manual_seed(0))
    blocks = Backbone("dinov2", Recipe(size=28, pooling="depths"), 3, weights).eval().compute_blocks(images)
    expected = Backbone("dinov2", Recipe(size=28), 3, weights).eval()(images)
    (final,) = (block for role, block in blocks if role == "final")
    torch.testing.assert_close(final, expected, atol=1e-4, rtol=0)
    assert sum(block.shape[1] for _, block in blocks) == 2 * 3 + 4 * 4 * 384


@pytest.mark.parametrize("resolution", [20, 48])
def test_a_resolution_resamples_like_pillow(resolution):
    image = np.random.default_rng(0).uniform(0, 255, (32, 32)).astype(np.float32)
    backbone = Backbone("resnet18", Recipe(size=32, resolution=resolution), 1, None)
    backbone.model = torch.nn.Flatten()
    actual = backbone(torch.from_numpy(image)[None, None]) * backbone.std[0] + backbone.mean[0]
    expected = np.asarray(Image.fromarray(image).resize((resolution,) * 2, Image.Resampling.BILINEAR))
    assert actual[0].numpy() == pytest.approx(expected.ravel(), abs=0.01)
