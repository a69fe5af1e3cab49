"""Small datasets on disk, for the tests of data loading."""

import numpy as np
import tifffile
from PIL import Image

from tasks.data.dataset import load_dataset
from tasks.data.resize import Shape
from tasks.discovery.layout import Layout
from tasks.discovery.scan import list_samples

IMAGE_SIZE = 8
NATIVE_SHAPE = Shape(IMAGE_SIZE, "pad")  # Does not resize an IMAGE_SIZE × IMAGE_SIZE image.


def make_noise(seed, *shape, dtype=np.uint8, max_value=255):
    return (
        np.random.default_rng(seed)
        .integers(0, max_value, shape or (IMAGE_SIZE, IMAGE_SIZE), endpoint=True)
        .astype(dtype)
    )


def write_image(path, values):
    """Write `values`: (frames, height, width) or (height, width) for TIFF, else what Pillow accepts."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".tif":
        tifffile.imwrite(path, values, photometric="minisblack")
    else:
        Image.fromarray(values).save(path)
    return path


def write_noise_images(root, names):
    """Write `make_noise(index)` as a grey image under each of `names`, and return `root`."""
    for seed, name in enumerate(names):
        write_image(root / name, make_noise(seed))
    return root


def load_data(data, **layout):
    return load_dataset(list_samples(data, Layout(**layout)), [NATIVE_SHAPE])


def get_sorted_samples(dataset):
    """Return the (label, pixels) pairs, sorted independently of the code under test."""
    return sorted(zip(dataset.labels, dataset.stacks[NATIVE_SHAPE].tolist(), strict=True))
