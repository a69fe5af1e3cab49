import shutil

import numpy as np
import pytest

from tasks.data.dataset import load_dataset
from tasks.data.description import format_dataset
from tasks.discovery.layout import Layout
from tasks.discovery.scan import list_samples
from tasks.formats.encoding import Encoding
from tasks.runtime.errors import InputError
from tests.tasks.image_files import (
    IMAGE_SIZE,
    NATIVE_SHAPE,
    get_sorted_samples,
    load_data,
    make_noise,
    write_image,
    write_noise_images,
)

STACKS = [(label, make_noise(seed, 11, IMAGE_SIZE, IMAGE_SIZE)) for seed, label in enumerate("aabb")]
EXPECTED = sorted((label, stack.tolist()) for label, stack in STACKS)
LIGHTS_ENCODING = Encoding(channels=11, bits=8, kind="lights")


def write_stacks(root, name="{label}/s{sample}/light_{frame}.png"):
    for sample, (label, stack) in enumerate(STACKS):
        if "{frame" not in name and "{letter" not in name:
            write_image(root / name.format(label=label, sample=sample), stack)
            continue
        for frame, values in enumerate(stack, 1):
            fields = {"frame": frame, "letter": chr(96 + frame), "counter": 100 * sample + frame}
            write_image(root / name.format(label=label, sample=sample, **fields), values)
    return root


@pytest.mark.parametrize(
    ("name", "layout", "kind"),
    [
        ("{label}/s{sample}.tif", {}, "channels"),
        ("{label}/s{sample}.tif", {"frames": "lights"}, "lights"),
        ("{label}/s{sample}/light_{frame}.png", {}, "lights"),
        ("{label}/s{sample}/light_{frame}.png", {"frames": "channels"}, "channels"),
        ("{label}/s{sample}/s{sample}_{frame:03}.BMP", {}, "lights"),
        ("{label}/2017 core {sample}. 250-355 µm/day/{frame}.png", {}, "lights"),
        ("{label}/s{sample}/stain_{letter}.tif", {}, "channels"),
        ("{label}/A0{sample}_w{frame}.tif", {"stack": r"(.+)_w\d"}, "channels"),
        ("{label}/A0{sample}_w{frame}.tif", {"stack": r"A\d+"}, "channels"),
        ("{label}/w{frame}_A0{sample}.tif", {"stack": r"w\d+_(.+)\."}, "channels"),
        ("{label}/patient{sample}/stack.tif", {}, "channels"),
        ("train/{label}/s{sample}/{frame}.png", {}, "lights"),
    ],
)
def test_every_stack_layout_gives_the_same_samples(tmp_path, name, layout, kind):
    dataset = load_data(write_stacks(tmp_path, name), **layout)
    assert get_sorted_samples(dataset) == EXPECTED
    assert dataset.encoding.kind == kind


@pytest.mark.parametrize(
    "name",
    [
        ".DS_Store",
        "a/Thumbs.db",
        "a/s0/._light_1.png",
        "a/s0/notes.txt",
        "__MACOSX/a/s0/light_1.png",
        ".ipynb_checkpoints/x.png",
        "a/.ipynb_checkpoints/x.png",
        "docs/readme.md",
        "overview.png",
    ],
)
def test_unrelated_files_are_skipped_and_reported(tmp_path, name):
    extra_file = write_stacks(tmp_path) / name
    extra_file.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(tmp_path / "a/s0/light_1.png", extra_file)
    dataset = load_data(tmp_path)
    assert get_sorted_samples(dataset) == EXPECTED
    assert any(extra_file.is_relative_to(skipped_path) for skipped_path in dataset.skipped)
    assert "Skipped" in format_dataset(dataset)


def test_symbolic_links_are_followed_without_cycles(tmp_path):
    write_stacks(tmp_path / "store")
    (tmp_path / "data").mkdir()
    for label in "ab":
        (tmp_path / "data" / label).symlink_to(tmp_path / "store" / label)
    (tmp_path / "store/a/loop").symlink_to(tmp_path / "data")
    assert get_sorted_samples(load_data(tmp_path / "data")) == EXPECTED


def test_class_names_are_naturally_sorted_and_unicode_normalized(tmp_path):
    names = [*map(str, range(12)), "Zoe\u0308", "細胞"]
    dataset = load_data(write_noise_images(tmp_path, [f"{name}/x.png" for name in names]))
    assert dataset.classes == [*names[:12], "Zo\u00eb", "細胞"]


def test_train_and_test_are_splits_and_the_test_split_may_lack_a_class(tmp_path):
    write_noise_images(
        tmp_path, ["Train/a/1.png", "Train/b/2.png", "val/b/3.png", "test/b/4.png", "plots/a/5.png"]
    )
    manifest = list_samples(tmp_path, Layout())
    train = load_dataset(manifest, [])
    assert sorted(zip(train.labels, train.ids, strict=True)) == [
        ("a", "Train/a/1.png"),
        ("b", "Train/b/2.png"),
        ("b", "val/b/3.png"),
    ]
    assert load_dataset(manifest.test, [], reference_encoding=train.encoding).labels == ["b"]
    assert "trained on Train, val; tested on test" in format_dataset(train)
    assert "plots" in format_dataset(train)


def test_a_class_may_be_called_train(tmp_path):
    assert load_data(write_noise_images(tmp_path, ["bus/1.png", "train/1.png"])).classes == ["bus", "train"]


def test_subdirectories_of_separate_images_suggest_groups(tmp_path):
    counts = {"a/ann": 2, "a/bob": 3, "b/cy": 4, "b/di": 5}
    write_noise_images(
        tmp_path,
        [
            f"{directory}/{'vwxyz'[index]}.png"
            for directory, count in counts.items()
            for index in range(count)
        ],
    )
    dataset = load_data(tmp_path)
    assert len(dataset.ids) == 14
    pattern = format_dataset(dataset).partition("--groups '")[2].partition("'")[0]
    assert set(load_data(tmp_path, groups=pattern).groups) == {"ann", "bob", "cy", "di"}


@pytest.mark.parametrize(
    "names",
    [
        ["a/p/left.png", "a/p/right.png", "b/q/top.png", "b/q/side.png"],
        ["a/p/1.png", "a/p/2.png", "b/q/1.png", "b/q/2.png", "b/q/3.png"],
    ],
)
def test_ambiguous_subdirectories_require_the_subfolders_option(tmp_path, names):
    with pytest.raises(InputError, match="--subfolders frames or --subfolders images"):
        load_data(write_noise_images(tmp_path, names))
    assert len(load_data(tmp_path, subfolders="images").ids) == len(names)


def test_numbered_color_images_are_not_inferred_to_be_frames(tmp_path):
    for seed, name in enumerate(["a/p/1.png", "a/p/2.png", "b/q/1.png", "b/q/2.png"]):
        write_image(tmp_path / name, make_noise(seed, IMAGE_SIZE, IMAGE_SIZE, 3))
    with pytest.raises(InputError, match=r"colour images.*--subfolders"):
        load_data(tmp_path)
    assert "converted to grey" in format_dataset(load_data(tmp_path, subfolders="frames"))


@pytest.mark.parametrize(
    ("names", "layout", "message"),
    [
        ([], {}, "contains no usable images"),
        (["1.png", "2.png"], {}, "no class directories"),
        (["a/1.png", "a/2.png"], {}, "only one class, 'a'"),
        (["a/C1.png", "b/x.png"], {"groups": r"C\d"}, "does not match 1 id: b/x.png"),
        (["a/1.png", "b/1.png"], {"groups": "("}, "not a regular expression"),
        (["a/A_w1.png", "a/B_w1.png", "b/C_w1.png"], {"stack": r"_w\d"}, "must capture the part"),
        (["a/A_w1.png", "a/map.png", "b/C_w1.png"], {"stack": r"(.)_w"}, r"does not match \S+map.png"),
        (
            ["a/A_w1.png", "a/A_w2.png", "a/B_w1.png", "a/B_w2.png", "b/C_w1.png", "b/C_w3.png"],
            {"stack": r"(.)_w"},
            "C_w1.png has the frames 1, 3; most samples have 1, 2",
        ),
        (
            ["a/p/dapi.png", "a/p/gfp.png", "a/q/dapi.png", "a/q/gfp.png", "b/r/dapi.png", "b/r/rfp.png"],
            {},
            "r has the frames dapi, rfp",
        ),
    ],
)
def test_invalid_layout_error_states_the_cause(tmp_path, names, layout, message):
    with pytest.raises(InputError, match=message):
        load_data(write_noise_images(tmp_path, names), **layout)


def test_missing_directory_is_reported(tmp_path):
    with pytest.raises(InputError, match="nowhere does not exist"):
        load_data(tmp_path / "nowhere")


@pytest.mark.parametrize("suffix", ["oib", "VSI", "lsm"])
def test_microscope_format_is_rejected_until_a_converted_copy_exists(tmp_path, suffix):
    (write_noise_images(tmp_path, ["a/1.png", "b/1.png"]) / f"b/cell.{suffix}").touch()
    with pytest.raises(InputError, match=rf"cell\.{suffix} .*bfconvert"):
        load_data(tmp_path)
    write_image(tmp_path / "b/cell.ome.tif", make_noise(9))
    assert len(load_data(tmp_path).ids) == 3


@pytest.mark.parametrize(
    ("relative_path", "expected"),
    [
        ("", [("a/s0", "a"), ("a/s1", "a"), ("b/s2", "b"), ("b/s3", "b")]),
        ("a", [("s0", None), ("s1", None)]),
        ("a/s0", [("s0", None)]),
    ],
)
def test_prediction_accepts_classes_unlabelled_stacks_or_one_stack(tmp_path, relative_path, expected):
    manifest = list_samples(
        write_stacks(tmp_path) / relative_path, Layout(groups="C9"), labelled=False, encoding=LIGHTS_ENCODING
    )
    dataset = load_dataset(manifest, [NATIVE_SHAPE], reference_encoding=LIGHTS_ENCODING)
    assert list(zip(dataset.ids, dataset.labels, strict=True)) == expected
    np.testing.assert_array_equal(dataset.stacks[NATIVE_SHAPE][0], STACKS[0][1])


def test_encoding_distinguishes_sample_directories_from_frame_directories(tmp_path):
    write_stacks(tmp_path / "pages", "{sample}.tif")
    write_stacks(tmp_path / "frames")
    image_encoding = Encoding(channels=3, bits=8, kind="image")
    for relative_path, encoding, count in [
        ("pages", LIGHTS_ENCODING, 4),
        ("pages/0.tif", LIGHTS_ENCODING, 1),
        ("frames/a/s0", image_encoding, 11),
    ]:
        assert (
            len(list_samples(tmp_path / relative_path, Layout(), labelled=False, encoding=encoding).samples)
            == count
        )


def test_median_side_uses_the_longer_sides(tmp_path):
    for name, size in {"a/1.png": (5, 30), "a/2.tif": (20, 10), "b/3.png": (9, 9)}.items():
        write_image(tmp_path / name, make_noise(0, *size))
    assert load_data(tmp_path).median_side == 20


def test_foraminifera_load_in_the_layout_of_their_archive(tmp_path, real_data):
    root = tmp_path / "NCSU-CUB Foram Images 01"
    for index, specimen in enumerate(sorted((real_data / "foram/stacks").iterdir())):
        copy = root / f"NCSU-CUB_Foram_Images_{('G-ruber', 'Others')[index % 2]}" / specimen.name
        shutil.copytree(specimen, copy, copy_function=shutil.copyfile)
    assert format_dataset(load_data(root)).startswith("8 samples: 8-bit stacks of 16 lights")
