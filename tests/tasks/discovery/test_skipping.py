"""Files and directories that are not samples or classes: masks, thumbnails, copies and splits."""

import shutil

import numpy as np
import pytest

from tasks.discovery.layout import Layout
from tasks.discovery.scan import list_samples
from tasks.runtime.errors import InputError
from tests.tasks.image_files import load_data, make_noise, write_image, write_noise_images

MASK = np.pad(np.full((4, 4), 255, np.uint8), 2)
NAMES = ["a/1.png", "a/2.png", "b/3.png", "b/4.png"]


def format_names(name):
    return [name.format(label=label, index=index) for index, label in enumerate("aabb")]


@pytest.mark.parametrize(
    ("image", "derived", "pixels"),
    [
        ("{label}/scan ({index}).png", "{label}/scan ({index})_mask.png", MASK),
        ("{label}/scan{index}.png", "{label}/scan{index}_mask_1.png", MASK),
        ("{label}/ISIC_{index}.jpg", "{label}/ISIC_{index}_Segmentation.png", MASK // 255),
        ("{label}/image_{index}.png", "{label}/mask_{index}.png", MASK),
        ("{label}/{index}.jpg", "{label}/{index}.png", MASK),
        ("{label}/images/{index}.png", "{label}/masks/{index}.png", MASK),
        ("{label}/{index}.png", "masks/{label}/{index}.png", MASK),
        ("{label}/{index}.png", "{label}/{index}_thumb.png", make_noise(9, 4, 4)),
    ],
)
def test_masks_and_thumbnails_are_skipped_and_counted(tmp_path, image, derived, pixels):
    for name in format_names(derived):
        write_image(tmp_path / name, pixels)
    dataset = load_data(write_noise_images(tmp_path, format_names(image)))
    assert sorted(dataset.ids) == format_names(image)
    assert set(dataset.skipped) == {str(tmp_path / name) for name in format_names(derived)}


@pytest.mark.parametrize(
    "name", ["{label}/{index}_mask.png", "{label}/{index}_thumb.png", "{label}/{index}.bmp"]
)
def test_photos_with_the_names_of_masks_are_samples(tmp_path, name):
    names = format_names("{label}/{index}.png") + format_names(name)
    assert sorted(load_data(write_noise_images(tmp_path, names)).ids) == sorted(names)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("TrainData", "Testing Images"),
        ("train", "testset"),
        ("train2017", "test2018"),
        ("train_new", "old_test"),
    ],
)
def test_split_names_may_have_a_prefix_or_suffix(tmp_path, train, test):
    write_noise_images(tmp_path, [f"{split}/{name}" for split in (train, test) for name in NAMES])
    manifest = list_samples(tmp_path, Layout())
    for split, samples in (train, manifest.samples), (test, manifest.test.samples):
        assert [(sample.id, sample.label) for sample in samples] == [(f"{split}/{n}", n[0]) for n in NAMES]


@pytest.mark.parametrize(
    "classes", [["freight_train", "test_tube"], ["freight_train"], ["train_1", "train_2"]]
)
def test_class_names_may_contain_split_names(tmp_path, classes):
    write_noise_images(tmp_path, [f"{name}/1.png" for name in classes])
    assert [sample.label for sample in list_samples(tmp_path, Layout()).samples] == classes


def test_nested_copy_is_skipped_only_if_it_is_identical(tmp_path):
    root = write_noise_images(tmp_path / "data", NAMES)
    shutil.copytree(write_noise_images(tmp_path / "copy", NAMES), root / "backup/cells")
    assert sorted(load_data(root).ids) == NAMES
    write_image(root / "backup/cells/a/1.png", make_noise(9))
    with pytest.raises(InputError, match=r"backup/ contains the class directories a, b.*--exclude '/backup'"):
        load_data(root)
    assert sorted(load_data(root, exclude="/backup").ids) == NAMES


@pytest.mark.parametrize(
    ("pattern", "excluded"),
    [
        ("1.png", ["a/1.png"]),
        ("b", ["b/3.png", "b/4.png"]),
        ("./b/", ["b/3.png", "b/4.png"]),
        ("*/[23].*", ["a/2.png", "b/3.png"]),
        ("a*.png", []),
        ("/1.png", []),
    ],
)
def test_exclude_matches_files_and_directories(tmp_path, pattern, excluded):
    (write_noise_images(tmp_path, NAMES) / "a/photo.heic").touch()
    manifest = list_samples(tmp_path, Layout(exclude=[pattern, "*.heic"]))
    assert [sample.id for sample in manifest.samples] == [name for name in NAMES if name not in excluded]
    assert manifest.diagnostics.problems == []
