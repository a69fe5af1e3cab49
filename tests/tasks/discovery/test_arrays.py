import numpy as np
import pytest

from tasks.data.dataset import load_dataset
from tasks.data.resize import Shape
from tasks.discovery.arrays import stage_arrays
from tasks.discovery.layout import Layout
from tasks.discovery.scan import list_samples
from tasks.runtime.errors import InputError

SHAPE = Shape(16, "pad")


def load_arrays(samples):
    with stage_arrays(samples) as table_path:
        dataset = load_dataset(list_samples(table_path, Layout(), labelled=False), [SHAPE])
    return dataset.stacks[SHAPE][np.argsort(dataset.ids)]


@pytest.mark.parametrize(
    ("shape", "move_frames_first"),
    [
        ((16, 16), lambda arrays: arrays[:, None].repeat(3, 1)),
        ((16, 16, 3), lambda arrays: arrays.transpose(0, 3, 1, 2)),
        ((5, 16, 16), lambda arrays: arrays),
    ],
)
def test_grey_color_and_stacked_arrays_keep_their_pixels(shape, move_frames_first):
    arrays = np.random.default_rng(0).integers(0, 256, (12, *shape), np.uint8)
    assert np.array_equal(load_arrays(arrays), move_frames_first(arrays))


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "There are no samples"),
        (np.zeros((16, 16), np.uint8), r"For one image, pass \[image\]"),
        (np.zeros((16, 16, 3), np.uint8), r"For one image, pass \[image\]"),
        (["a.png"], r"Not found: .*a\.png"),
        (["a.png", np.zeros((8, 8))], "Sample 0 is not a numeric array"),
        ([np.zeros((8, 8)), [[1, 2], [3]]], "Sample 1 is not a numeric array"),
        ([np.full((8, 8), np.nan), np.zeros((8, 8))], "^Sample 0 holds NaN"),
        ([np.zeros((8, 8))] * 10 + [np.zeros((16, 16, 4))], "^Sample 10 has the shape"),
    ],
)
def test_invalid_array_is_reported_by_index(samples, message):
    with pytest.raises(InputError, match=message):
        load_arrays(samples)
