import numpy as np
import pytest
from scipy.fft import dct

from tasks.colorizations.builtin import check_colorization, render_first_view
from tasks.runtime.errors import InputError

STACKS = np.random.default_rng(0).uniform(60, 180, (2, 7, 24, 24)).astype(np.float32)


def render(name, stacks):
    return render_first_view(name, np.ascontiguousarray(stacks, np.float32), lights=False)


@pytest.mark.parametrize(("name", "indices"), [("bands_7_1_3", [6, 0, 2]), ("bands_2", [1, 1, 1])])
def test_bands_count_from_one(name, indices):
    assert np.array_equal(render(name, STACKS), STACKS[:, indices])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bands_8", "fails on 7 frames"),
        ("bands_0", "Unknown"),
        ("bands_1_2", "Unknown"),
        ("stain_separation", "requires 3"),
    ],
)
def test_an_impossible_colorization_is_named(name, message):
    with pytest.raises(InputError, match=message):
        check_colorization(name, 7)


def test_spectral_cosines_are_standardized_cosine_coefficients():
    coefficients = dct(STACKS, axis=1)[:, :3].reshape(6, -1)
    planes = render("spectral_cosines", STACKS).reshape(6, -1)
    assert np.corrcoef(coefficients, planes).diagonal(6).min() > 0.995
    assert planes.std(axis=1) == pytest.approx(48, abs=2)


def test_local_contrast_ignores_gain_and_offset():
    assert render("local_contrast", 0.5 * STACKS + 100) == pytest.approx(
        render("local_contrast", STACKS), abs=1
    )


def test_haematoxylin_darkens_only_its_own_plane():
    amounts = np.array([0, 0.5, 1])
    pixels = 256 * np.exp(-np.outer([0.65, 0.70, 0.29], amounts)) - 1
    planes = render("stain_separation", pixels[None, :, None])[0, :, 0]
    assert planes == pytest.approx(192 * np.exp(-np.outer([1, 0, 0], amounts)), abs=0.01)


def draw_comma(x, y):
    """Return a bright head with a tail along x, and a spot on one side of it."""
    blobs = (0, 0, 0.2), (0.2, 0, 0.13), (0.4, 0, 0.1), (0.55, 0, 0.07), (0, 0.2, 0.08)
    return 20 + 200 * np.max([np.hypot(x - left, y - top) < radius for left, top, radius in blobs], axis=0)


def test_the_foreground_does_not_depend_on_position_angle_or_scale_but_keeps_chirality():
    rng = np.random.default_rng(0)
    y, x = np.mgrid[-1:1:96j, -1:1:96j]
    images = []
    for angle, scale, left, top in rng.uniform([0, 0.8, -0.2, -0.2], [6.28, 1.1, 0.2, 0.2], (6, 4)):
        points = ((x - left) + 1j * (y - top)) * np.exp(1j * angle) / scale
        images.append(draw_comma(points.real, points.imag))
    images.append(images[0][::-1])
    crops = render("foreground", np.array(images)[:, None])[:, 0]
    correlations = np.corrcoef(crops.reshape(len(crops), -1))[0]
    assert correlations[:-1].min() > 0.95 > correlations[-1]
    assert crops[-1] == pytest.approx(crops[0, ::-1], abs=0.1)
    assert (crops > 120).mean() > 3 * (np.array(images) > 120).mean()
