import re
import uuid

import numpy as np
import pytest

from tasks.runtime.errors import InputError
from tests.tasks.image_files import get_sorted_samples, load_data, make_noise, write_image, write_noise_images

STACKS = [(label, make_noise(seed, 3, 8, 8)) for seed, label in enumerate("aabb")]
EXPECTED = sorted((label, stack.tolist()) for label, stack in STACKS)


def write_channels(root, name):
    for sample, (label, stack) in enumerate(STACKS):
        for channel, values in enumerate(stack, 1):
            identifier = uuid.UUID(bytes=np.random.default_rng([sample, channel]).bytes(16))
            stain = ("DAPI", "GFP", "mCherry")[channel - 1]
            text = name.format(s=sample, c=channel, uuid=identifier, short=identifier.hex[:8], stain=stain)
            write_image(root / label / text, values)
    return root


@pytest.mark.parametrize(
    "name",
    [
        "A{s}_w{c}.tif",
        "A{s}_w{c}{uuid}.tif",
        "A{s}_w{c}{short}.tif",
        "A1_w{c}_s{s}.tif",
        "r01c0{s}f01p01-ch{c}sk1fk1fl1.tif",
        "C{c}-cell{s}.png",
        "scan_s{s}c{c}_ORG.tif",
        "plate_A0{s}f00d{c}.tif",
        "plate_T0001F00{s}L01A0{c}Z01C0{c}.tif",
        "tile{s}_B0{c}.tif",
        "cell{s}_{stain}.png",
        "{stain} {s}.png",
    ],
)
def test_channel_files_stop_with_the_pattern_that_joins_them(tmp_path, name):
    with pytest.raises(InputError, match="one file per channel") as error:
        load_data(write_channels(tmp_path, name))
    pattern, separate_pattern = re.findall("--stack '(.+?)'", str(error.value))
    assert get_sorted_samples(load_data(tmp_path, stack=pattern)) == EXPECTED
    assert len(load_data(tmp_path, stack=separate_pattern).ids) == 12


@pytest.mark.parametrize(
    ("name", "stack"), [("A{s}_w{c}{uuid}.tif", r"(.+)_w\d+"), ("A{s}/w{c}{uuid}.tif", None)]
)
def test_uuid_does_not_change_the_channel_order(tmp_path, name, stack):
    assert get_sorted_samples(load_data(write_channels(tmp_path, name), stack=stack)) == EXPECTED


def test_pattern_that_matches_part_of_an_identifier_is_rejected(tmp_path):
    with pytest.raises(InputError, match="order is unknown"):
        load_data(write_channels(tmp_path, "A{s}_w{c}{short}.tif"), stack=r"(.+)_w\d+")


def test_one_directory_per_channel_is_not_read_as_frames(tmp_path):
    with pytest.raises(InputError, match=r"DAPI, GFP, .* one directory per channel"):
        load_data(write_channels(tmp_path, "{stain}/{s}.png"))


@pytest.mark.parametrize("name", ["img_c{}.png", "patch{}.png", "{}_red.png", "plate_B0{}.png"])
def test_numbered_images_are_not_channels(tmp_path, name):
    names = [f"{label}/{name.format(index)}" for label in "ab" for index in range(3)]
    assert sorted(load_data(write_noise_images(tmp_path, names)).ids) == names
