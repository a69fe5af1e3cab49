import numpy as np
import pytest
from PIL import Image

from tasks.data.dataset import load_dataset
from tasks.data.resize import Shape
from tasks.discovery.arrays import list_given_samples
from tasks.runtime.errors import InputError

SHAPE = Shape(16, "pad")


def load_arrays(samples):
    dataset = load_dataset(list_given_samples(samples), [])
    return dataset.read_stacks(SHAPE)[np.argsort(list(map(int, dataset.ids)))]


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
        (["a.png"], r"a\.png does not exist"),
        (["a.png", np.zeros((8, 8))], "Sample 0 is not a numeric array"),
        ([np.zeros((8, 8)), [[1, 2], [3]]], "Sample 1 is not a numeric array"),
        ([np.full((8, 8), np.nan), np.zeros((8, 8))], "^Sample 0 holds NaN"),
        ([np.zeros((8, 8))] * 10 + [np.zeros((16, 16, 4))], "^Sample 10 has the shape"),
    ],
)
def test_invalid_array_is_reported_by_index(samples, message):
    with pytest.raises(InputError, match=message):
        load_arrays(samples)


@pytest.mark.parametrize(
    ("mode", "suffix", "options"),
    [
        *((mode, ".png", {}) for mode in ("P", "RGBA", "LA", "1", "I;16")),
        ("P", ".png", {"transparency": 15}),
        ("P", ".gif", {}),
        ("CMYK", ".jpg", {}),
        ("F", ".tif", {}),
        ("L", ".tif", {"save_all": True, "append_images": [Image.new("L", (16, 12), 9)]}),
        ("RGB", ".jpg", {"exif": b"Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0"}),
    ],
)
def test_a_pillow_image_has_the_pixels_of_its_file(tmp_path, mode, suffix, options):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 16, 4), np.uint8))
    image = image if "A" in mode else image.convert("L" if mode == "I;16" else "RGB")
    image.convert(mode).save(path := tmp_path / f"image{suffix}", **options)
    with Image.open(path) as opened:
        np.testing.assert_array_equal(load_arrays([opened]), load_arrays([path]), strict=True)
        np.testing.assert_array_equal(load_arrays(opened), load_arrays([path]), strict=True)


def test_labels_and_groups_are_taken_as_they_are():
    labels = ["a", "A b", "b", "a b", "1", "1.0"]
    samples = list_given_samples(np.zeros((6, 8, 8)), labels, ["Anonymous"] * 6).samples
    assert [(sample.label, sample.group, sample.files) for sample in samples] == [
        (label, "Anonymous", ()) for label in labels
    ]
