import numpy as np
import pytest

from tasks.formats.encoding import Encoding, compute_frame_ranges, find_clipped_samples, fit_encoding


def make_stack(*levels, background=100):
    """Return a stack with one frame per level: a square of that level on the background."""
    stack = np.full((len(levels), 8, 8), background, np.uint16)
    stack[:, 2:6, 2:6] = np.array(levels)[:, None, None]
    return stack


def fit_stacks(kind, stacks):
    return fit_encoding(len(stacks[0]), 16, kind, list(map(compute_frame_ranges, stacks)))


def test_eight_bit_values_are_not_rescaled():
    dim_stack = make_stack(120).astype(np.uint8)
    np.testing.assert_array_equal(
        fit_encoding(1, 8, "lights", [compute_frame_ranges(dim_stack)]).scale_pixels(dim_stack), dim_stack
    )


@pytest.mark.parametrize(
    ("kind", "expected"), [("channels", [[255, 255], [127.5, 51]]), ("lights", [[25.5, 255], [12.75, 51]])]
)
def test_dim_data_fills_the_range_and_samples_keep_their_brightness(kind, expected):
    stacks = np.stack([make_stack(200, 1100), make_stack(150, 300)])
    scaled = fit_stacks(kind, stacks).scale_pixels(stacks)
    np.testing.assert_allclose(scaled[:, :, 3, 3], expected, rtol=1e-6)
    assert not scaled[:, :, 0].any()


def test_hot_and_dead_pixels_do_not_change_the_scale():
    stack = make_stack(300)
    stack[0, 0, 0] = 65535
    stack[0, 7, 7] = 0
    encoding = fit_stacks("channels", [stack])
    assert (encoding.low, encoding.high) == ((100,), (300,))
    assert (encoding.scale_pixels(stack).min(), encoding.scale_pixels(stack).max()) == (0, 255)


def test_one_saturated_sample_is_clipped_and_excluded_from_the_scale():
    stacks = [make_stack(level) for level in [65535, *range(200, 220)]]
    encoding = fit_stacks("channels", stacks)
    assert encoding.high == (219,)
    assert find_clipped_samples(encoding, list(map(compute_frame_ranges, stacks))) == [0]


def test_a_constant_channel_becomes_zero():
    assert not fit_stacks("channels", [make_stack(100)]).scale_pixels(make_stack(100)).any()


def test_encoding_round_trips_through_json():
    encoding = fit_encoding(1, 32, "lights", [compute_frame_ranges(make_stack(333) / np.float32(7e5))])
    assert Encoding.model_validate_json(encoding.model_dump_json()) == encoding
