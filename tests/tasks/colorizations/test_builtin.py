import colorsys
import math
import statistics

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tasks.colorizations.builtin import (
    COLORIZATIONS,
    apply_colorization,
    check_colorization,
    colorize_dataset,
    render_first_view,
)
from tasks.colorizations.frame_order import rotate_frame_order, shuffle_frames
from tasks.colorizations.hsvpp import enhance_contrast, fuse_hues
from tasks.data.dataset import read_stack
from tasks.formats.encoding import Encoding
from tasks.models.transforms import apply_transforms
from tasks.runtime.errors import InputError


def compute_reference_percentile(values):
    return [sorted(values)[math.ceil(percent * len(values) / 100) - 1] for percent in (10, 50, 90)]


def compute_reference_gaussian(values):
    mean = statistics.fmean(values)
    std = statistics.stdev(values) if len(values) > 1 else 0
    return [max(mean - 2 * std, 0), mean, min(mean + 2 * std, 255)]


def compute_reference_luma(values):
    return [weight * statistics.fmean(values) for weight in (0.299, 0.587, 0.114)]


def compute_reference_means(values):
    geometric = statistics.geometric_mean(values) if all(values) else 0
    return [geometric, statistics.fmean(values), statistics.harmonic_mean(values)]


def compute_reference_hues(values):
    step = 256 / 255 / len(values)
    colors = [colorsys.hsv_to_rgb(index * step % 1, 1, value / 255) for index, value in enumerate(values)]
    return [sum(color[channel] ** 2 for color in colors) for channel in range(3)]


REFERENCE_FUNCTIONS = {
    "percentile": compute_reference_percentile,
    "gaussian": compute_reference_gaussian,
    "luma": compute_reference_luma,
    "means": compute_reference_means,
}


def apply_per_pixel(function, stack):
    return np.array(
        [[function(pixel.tolist()) for pixel in row] for row in stack.transpose(1, 2, 0)]
    ).transpose(2, 0, 1)


def assert_matches_references(stack):
    for name, function in REFERENCE_FUNCTIONS.items():
        assert render_first_view(name, stack[None], lights=True)[0] == pytest.approx(
            apply_per_pixel(function, stack), abs=2e-3
        )
    sums = apply_per_pixel(compute_reference_hues, stack)
    fused = fuse_hues(torch.from_numpy(stack[None]))[0].numpy()
    assert fused == pytest.approx(255 * (sums - sums.min()) / np.ptp(sums), abs=1e-6)


def create_random_stacks(seed, *shape):
    return np.random.default_rng(seed).integers(-20, 256, shape).clip(0).astype(np.float32)


@given(st.integers(1, 40), st.integers(0, 1000))
def test_each_colorization_equals_a_loop_over_pixels_for_any_number_of_frames(frame_count, seed):
    assert_matches_references(create_random_stacks(seed, frame_count, 4, 5))


def test_each_colorization_equals_a_loop_over_pixels_on_real_shells(real_data):
    directories = sorted((real_data / "foram/stacks").iterdir())
    assert len(directories) == 8
    for directory in directories:
        assert_matches_references(read_stack(directory)[0][:, ::17, ::17].astype(np.float32))


def test_hsvpp_equals_the_matlab_fusion_and_approximates_its_enhancement(real_data):
    stack, _ = read_stack(next((real_data / "foram/stacks").glob("*Trial_1 *")))
    fused = fuse_hues(torch.from_numpy(stack[None]).roll(9, 1))
    matlab_images = {
        name: np.array(Image.open(real_data / f"foram/hsvpp/{name}.png")) for name in ("fused", "enhanced")
    }
    assert (fused[0].round().permute(1, 2, 0).numpy() == matlab_images["fused"]).all()
    assert abs(enhance_contrast(fused)[0].permute(1, 2, 0).numpy() - matlab_images["enhanced"]).mean() < 5


@pytest.mark.parametrize("name", [name for name in COLORIZATIONS if name != "stain_separation"])
@pytest.mark.parametrize("blank_frame_count", [0, 14])
def test_the_result_is_independent_of_the_first_light(name, blank_frame_count):
    stacks = create_random_stacks(0, 3, 16, 8, 8)
    stacks[:, :blank_frame_count] = 0
    expected = apply_colorization(name, torch.from_numpy(stacks), lights=True)
    for start in range(1, 16):
        channels = apply_colorization(name, torch.from_numpy(stacks).roll(start, 1), lights=True)
        assert channels.numpy() == pytest.approx(expected.numpy(), abs=1e-3)


def test_rotation_preserves_the_cyclic_order_and_starts_at_every_light():
    stacks = torch.from_numpy(create_random_stacks(1, 800, 8, 4, 4))
    stacks[:, :, 0, 0] = torch.arange(8)
    frame_orders = rotate_frame_order(stacks)[:, :, 0, 0].long()
    assert (frame_orders.diff(dim=1) % 8 == 1).all()
    assert frame_orders[:, 0].bincount().min() > 70


def test_shuffling_is_independent_of_the_input_order():
    stacks = torch.from_numpy(create_random_stacks(2, 5, 16, 4, 4))
    assert torch.equal(shuffle_frames(stacks), shuffle_frames(stacks[:, torch.randperm(16)]))
    assert torch.equal(shuffle_frames(stacks).sort(1).values, stacks.sort(1).values)


@pytest.mark.parametrize("name", ["rgb", "channels"])
def test_channels_keep_their_identity(name):
    stacks = create_random_stacks(3, 20, 3, 4, 4)
    assert (render_first_view(name, stacks, lights=False) == stacks).all()


@pytest.mark.parametrize("name", [name for name in COLORIZATIONS if name != "stain_separation"])
@pytest.mark.parametrize("frame_count", [1, 2, 3])
@pytest.mark.parametrize("level", [0, 255])
def test_a_blank_stack_stays_in_range(name, frame_count, level):
    image = render_first_view(name, np.full((1, frame_count, 6, 6), level, np.float32), lights=True)
    assert ((image >= 0) & (image <= 255.001)).all()


def get_selected_frames(name, frame_count, view_count):
    channels = torch.arange(frame_count).view(1, -1, 1, 1).expand(view_count, -1, 2, 2)
    return apply_transforms(
        COLORIZATIONS[name], channels, torch.arange(view_count), torch.eye(2, 3).expand(view_count, 2, 3)
    )[..., 0, 0]


def test_grayset_renders_each_frame_as_a_grayscale_image():
    assert get_selected_frames("grayset", 5, 5).tolist() == [[frame] * 3 for frame in range(5)]


def test_triples_are_distinct_frames_and_cover_all_permutations():
    triples = {tuple(triple) for triple in get_selected_frames("triples", 6, 4096).round().tolist()}
    assert all(len(set(triple)) == 3 for triple in triples)
    assert len(triples) == 6 * 5 * 4


def test_16_bit_data_preserves_differences_below_one_8_bit_level():
    encoding = Encoding(channels=3, bits=16, kind="channels", low=(0,), high=(65535,))
    stacks = np.array([1000, 1020], np.uint16).reshape(2, 1, 1, 1).repeat(3, 1)
    assert colorize_dataset("rgb", stacks, encoding)[:, 0, 0, 0] == pytest.approx(
        [1000 / 257, 1020 / 257], abs=0.002
    )


def test_rgb_needs_three_channels():
    with pytest.raises(InputError, match=r"these samples have 16\. Use 'channels'"):
        check_colorization("rgb", 16)
