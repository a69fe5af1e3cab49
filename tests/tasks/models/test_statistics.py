import numpy as np
import pytest
import torch
from scipy.stats import skew

from tasks.models.backbone import Backbone
from tasks.recipe import Recipe


def compute_statistics(images):
    return Backbone("statistics", Recipe(size=images.shape[-1]), images.shape[1], {})(images)


def create_images(band_count, size=32):
    return 255 * torch.rand(2, band_count, size, size, generator=torch.Generator().manual_seed(0)) ** 2


def test_the_features_include_the_statistics_that_numpy_computes():
    images = create_images(3)
    features = compute_statistics(images)[0].numpy()
    red, green, _ = images[0].double().numpy()
    center = slice(15, 17), slice(15, 17)
    expected = [
        red.mean(),
        green[center].mean(),
        green.std(),
        np.quantile(red, 0.95, method="nearest"),
        red[8:24, 8:24].max(),
        (red.mean() - green.mean()) / (red.mean() + green.mean() + 1),
        ((red - green) / (red + green + 1)).std(),
        np.corrcoef(red.ravel(), green.ravel())[0, 1]
        * red.std()
        * green.std()
        / (red.std() + 0.01)
        / (green.std() + 0.01),
        skew(red.ravel()) * (red.std() / (red.std() + 0.1)) ** 3,
        np.mean([abs(np.diff(red, axis=axis)).mean() for axis in (0, 1)]),
    ]
    for value in expected:
        assert np.isclose(features, value, rtol=2e-5, atol=1e-6).any(), value


@pytest.mark.parametrize(("band_count", "size"), [(1, 16), (2, 17), (13, 40), (300, 16)])
def test_any_band_count_gives_finite_features_of_bounded_length(band_count, size):
    images = create_images(band_count, size)
    images[1] = 0
    features = compute_statistics(images)
    assert features.isfinite().all()
    assert features.shape[1] < 4000 + 5 * band_count
    torch.testing.assert_close(compute_statistics(images[:1]), features[:1], rtol=1e-4, atol=1e-4)


def test_mixed_precision_does_not_change_the_features():
    images = create_images(5)
    expected = compute_statistics(images)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(compute_statistics(images), expected)
