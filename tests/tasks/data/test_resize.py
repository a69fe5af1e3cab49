import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tasks.data.resize import Shape, resize_stack
from tests.tasks.image_files import make_noise


@pytest.mark.parametrize(("fit", "height"), [("pad", 10), ("squash", 20)])
def test_pad_preserves_the_aspect_ratio_and_squash_does_not(fit, height):
    stack = np.full((1, 40, 80), 200, np.uint8)
    stack[:, 10:30, 30:50] = 0
    resized = resize_stack(stack, Shape(40, fit))[0]
    assert ((resized < 100).any(axis=1).sum(), (resized < 100).any(axis=0).sum()) == (height, 10)
    assert (resized[0] == 200).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_downscaling_averages_fine_stripes(dtype):
    stripes = np.tile(np.array([0, 200], dtype), (1, 90, 45))
    np.testing.assert_allclose(resize_stack(stripes, Shape(10, "pad"))[:, :, 1:-1], 100, atol=2)


@given(
    st.integers(1, 40),
    st.integers(1, 40),
    st.builds(Shape, st.integers(1, 30), st.sampled_from(["pad", "squash"])),
    st.sampled_from([np.uint8, np.uint16, np.int16, np.float32]),
)
def test_resizing_preserves_dtype_and_value_range(height, width, shape, dtype):
    stack = make_noise(0, 2, height, width, dtype=dtype, max_value=100) + dtype(100)
    resized = resize_stack(stack, shape)
    assert (resized.shape, resized.dtype) == ((2, shape.size, shape.size), dtype)
    assert stack.min() - 1e-3 <= resized.min() <= resized.max() <= stack.max() + 1e-3


@pytest.mark.parametrize("frame_count", range(1, 10))
def test_resizing_frames_together_equals_resizing_each_frame(frame_count):
    stack = np.random.default_rng(frame_count).integers(256, size=(frame_count, 41, 29), dtype=np.uint8)
    expected = [Image.fromarray(frame).resize((16, 16), Image.Resampling.BILINEAR) for frame in stack]
    assert (resize_stack(stack, Shape(16, "squash")) == expected).all()
