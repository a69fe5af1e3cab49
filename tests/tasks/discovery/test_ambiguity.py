"""Data with two plausible readings stops, and the options in the message give each reading."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from itertools import batched

import numpy as np
import pytest

from tasks.discovery.containers.staging import stage_containers
from tasks.discovery.layout import Layout
from tasks.discovery.scan import create_input_error, list_samples
from tasks.runtime.errors import InputError
from tests.tasks.image_files import make_noise, write_image, write_noise_images

MASK = np.pad(np.full((4, 4), 255, np.uint8), 2)


def list_valid_samples(data, **options):
    with stage_containers():
        manifest = list_samples(data, Layout(**options))
        if manifest.diagnostics.problems:
            raise create_input_error(manifest.diagnostics.problems)
    return manifest


def get_labels(manifest):
    return {sample.id: sample.label for sample in manifest.samples}


def follow_advice(data, message, **options):
    """Return the manifest that each run of adjacent options in the expected error gives."""
    with pytest.raises(InputError, match=message) as error:
        list_valid_samples(data, **options)
    manifests = []
    for advice in re.findall(r"(?: --[a-z-]+ '[^']*')+", str(error.value)):
        words = shlex.split(advice)
        changes = {name[2:].replace("-", "_"): value for name, value in batched(words, 2, strict=True)}
        manifests.append(list_valid_samples(data, **options | changes))
    return manifests


def write_rows(path, *rows):
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


def write_tree(root, tops, inners, prefix=""):
    """Write TOP/INNER/ directories with different numbers of files, and return the ids."""
    names = [
        f"{prefix}{top}/{inner}/{'uvwxyz'[index]}{top}.png"
        for top_index, top in enumerate(tops)
        for inner_index, inner in enumerate(inners)
        for index in range(1 + (top_index + 2 * inner_index) % 5)
    ]
    write_noise_images(root, names)
    return names


@pytest.mark.parametrize(
    ("prefix", "tops", "inners"),
    [
        ("", ["900", "901", "902", "903", "904"], ["0", "1"]),
        ("", ["fold_0", "fold_1", "fold_2"], ["cat", "dog"]),
        ("", ["benign", "malignant"], ["40X", "100X"]),
        ("train/", ["site_a", "site_b"], ["cat", "dog"]),
    ],
)
def test_top_directories_with_the_same_subdirectories_have_two_readings(tmp_path, prefix, tops, inners):
    names = write_tree(tmp_path, tops, inners, prefix)
    inner, top = follow_advice(tmp_path, "same subdirectories", subfolders="images")
    assert get_labels(inner) == {name: name.split("/")[-2] for name in names}
    assert get_labels(top) == {name: name.split("/")[-3] for name in names}


def test_the_directories_above_the_classes_are_groups(tmp_path):
    write_tree(tmp_path, [f"p{index}" for index in range(8)], ["0", "1"])
    manifest, _ = follow_advice(tmp_path, "same subdirectories")
    assert all(sample.group == sample.id[:2] for sample in manifest.samples)


def test_classes_may_lie_at_any_depth(tmp_path):
    for site in "AB":
        write_tree(tmp_path, [f"{site}{index}" for index in range(4)], ["neg", "pos"], f"site{site}/")
    inner, top = follow_advice(tmp_path, r"same subdirectories \(neg, pos\)")
    assert all([sample.group, sample.label] == sample.id.split("/")[1:3] for sample in inner.samples)
    assert set(get_labels(top).values()) == {"siteA", "siteB"}


def test_patients_with_one_class_each_are_not_classes(tmp_path):
    write_noise_images(tmp_path, [f"p{index}/{'ab'[index % 2]}/x.png" for index in range(6)])
    manifest, _ = follow_advice(tmp_path, "same subdirectories")
    assert [sample.label for sample in manifest.samples] == list("ababab")


def test_subdirectories_that_are_declared_groups_are_not_classes(tmp_path):
    names = write_tree(tmp_path, ["normal", "tumor"], ["ann", "bob"])
    manifest = list_valid_samples(tmp_path, groups="/(.+)/", subfolders="images")
    assert get_labels(manifest) == {name: name.split("/")[0] for name in names}


def test_specimens_may_be_numbered_within_each_class(tmp_path):
    write_noise_images(tmp_path, [f"{a}/s{b}/light{c}.png" for a in "ab" for b in "123" for c in "12"])
    assert get_labels(list_valid_samples(tmp_path)) == {f"{a}/s{b}": a for a in "ab" for b in "123"}


def test_patients_whose_classes_look_like_stacks_are_not_classes(tmp_path):
    write_noise_images(tmp_path, [f"p{a}/{b}/{c}.png" for a in "123" for b in "01" for c in "123"])
    manifest, _ = follow_advice(tmp_path, "same subdirectories")
    assert [sample.label for sample in manifest.samples] == list("000111") * 3


def test_labels_may_be_part_of_the_file_names(tmp_path):
    write_noise_images(tmp_path, ["train/cat.1.png", "train/dog.1.png", "test/dog.2.png"])
    manifest = list_valid_samples(tmp_path, labels=r"(\w+)\.\d")
    assert get_labels(manifest) == {"train/cat.1.png": "cat", "train/dog.1.png": "dog"}
    assert get_labels(manifest.test) == {"test/dog.2.png": "dog"}
    with pytest.raises(InputError, match=r"--labels 'cat' .* does not match 2 ids: test/dog\.2\.png"):
        list_valid_samples(tmp_path, labels="cat")


@pytest.mark.parametrize("name", ["eval", "holdout"])
def test_a_split_with_an_unknown_name_is_tested_or_trained_on_as_told(tmp_path, name):
    names = write_tree(tmp_path, ["train", name], ["a", "b"])
    tested, merged, omitted = follow_advice(tmp_path, "may be splits")
    assert get_labels(tested) == {path: path.split("/")[1] for path in names if path.startswith("train")}
    assert get_labels(tested.test) == {path: path.split("/")[1] for path in names if path.startswith(name)}
    assert get_labels(merged) == get_labels(tested) | get_labels(tested.test)
    assert (get_labels(omitted), omitted.test) == (get_labels(tested), None)


def test_training_on_an_unknown_split_keeps_the_test_split(tmp_path):
    write_tree(tmp_path, ["train", "dev", "test"], ["a", "b"])
    _, merged, omitted = follow_advice(tmp_path, "dev is not train")
    for manifest, expected in (merged, {"train", "dev"}), (omitted, {"train"}):
        assert {sample.split for sample in manifest.samples} == expected
        assert {sample.split for sample in manifest.test.samples} == {"test"}


def test_a_directory_next_to_the_training_classes_is_no_class(tmp_path):
    write_noise_images(tmp_path, ["train/a/1.png", "train/b/2.png", "to_predict/3.png"])
    assert get_labels(list_valid_samples(tmp_path)) == {"train/a/1.png": "a", "train/b/2.png": "b"}
    tested, *_ = follow_advice(write_noise_images(tmp_path, ["eval/a/4.png"]), "may be splits")
    assert get_labels(tested.test) == {"eval/a/4.png": "a"}


def test_splits_may_lie_inside_the_classes(tmp_path):
    names = write_tree(tmp_path, ["a", "b"], ["train", "test"])
    assert get_labels(list_valid_samples(tmp_path).test) == {n: n[0] for n in names if "/test/" in n}


@pytest.mark.parametrize("directory", ["val/images", "test/unknown", "test"])
def test_a_split_without_class_directories_is_skipped(tmp_path, directory):
    write_noise_images(tmp_path, ["train/a/images/1.png", "train/b/images/2.png", f"{directory}/3.png"])
    manifest = list_valid_samples(tmp_path)
    assert get_labels(manifest) == {"train/a/images/1.png": "a", "train/b/images/2.png": "b"}
    assert "unlabelled" in manifest.diagnostics.skipped[str(tmp_path / directory / "3.png")]


PLATE_FILES = [f"plate{index // 4}/{index}.png" for index in range(8)]


@pytest.mark.parametrize("is_zipped", [False, True])
@pytest.mark.parametrize("header", [("file", "label", "dose"), ("file", "treatment", "dose")])
def test_a_sheet_that_contradicts_the_directories_stops(tmp_path, header, is_zipped):
    data = write_noise_images(tmp_path / "data", PLATE_FILES)
    labels = dict(zip(PLATE_FILES, "abababab", strict=True))
    write_rows(data / "sheet.csv", header, *((name, label, 5) for name, label in labels.items()))
    if is_zipped:
        data = tmp_path / shutil.make_archive(tmp_path / "data", "zip", tmp_path, "data")
    from_sheet, from_directories = follow_advice(data, r"the sheet \S+sheet\.csv")
    assert get_labels(from_sheet) == labels
    assert get_labels(from_directories) == {name: name[:6] for name in PLATE_FILES}


@pytest.mark.parametrize("header", ["file,label", "sample,prediction,confidence", "unrelated"])
def test_a_sheet_that_adds_nothing_to_the_directories_is_ignored(tmp_path, header):
    write_noise_images(tmp_path, PLATE_FILES)
    rows = [(name, name[5] if "label" in header else index % 2) for index, name in enumerate(PLATE_FILES)]
    write_rows(tmp_path / "sheet.csv", [header], *([] if header == "unrelated" else rows))
    (tmp_path / "damaged.parquet").write_text("text")
    assert get_labels(list_valid_samples(tmp_path)) == {name: name[:6] for name in PLATE_FILES}


def test_a_sheet_of_patients_gives_groups_to_the_class_directories(tmp_path):
    names = [f"{'ab'[index % 2]}/{index}.png" for index in range(12)]
    rows = [(f"{index}.png", f"P{index // 2}") for index in range(12)]
    write_rows(write_noise_images(tmp_path, names) / "patients.csv", ("file", "patient_id"), *rows)
    grouped, ungrouped = follow_advice(tmp_path, "take the groups from the sheet")
    assert get_labels(grouped) == get_labels(ungrouped) == {name: name[0] for name in names}
    assert [sample.group for sample in grouped.samples] == [patient for _, patient in rows]


@pytest.mark.parametrize("has_one_sheet", [False, True])
def test_inner_sheets_keep_the_splits_of_the_directories(tmp_path, has_one_sheet):
    write_noise_images(tmp_path, ["train_images/0.png", "train_images/1.png", "test_images/0.png"])
    header = ("file", "label")
    write_rows(tmp_path / "sample_submission.csv", header, ("0.png", "a"))
    if has_one_sheet:
        rows = ("train_images/0.png", "a"), ("1.png", "b"), ("test_images/0.png", "b")
        write_rows(tmp_path / "labels.csv", header, *rows)
    else:
        write_rows(tmp_path / "train.csv", header, ("0.png", "a"), ("1.png", "b"))
        write_rows(tmp_path / "test.csv", header, ("0.png", "b"))
    manifest = list_valid_samples(tmp_path)
    assert get_labels(manifest) == {"train_images/0.png": "a", "train_images/1.png": "b"}
    assert get_labels(manifest.test) == {"test_images/0.png": "b"}


def test_a_sheet_in_each_directory_names_the_files_next_to_it(tmp_path):
    write_noise_images(tmp_path, ["p/0.png", "p/1.png", "q/0.png", "q/1.png"])
    for plate, labels in ("p", "ab"), ("q", "ba"):
        write_rows(tmp_path / plate / "labels.csv", ("id", "label"), *enumerate(labels))
    manifest, _ = follow_advice(tmp_path, r"the sheet \S+p/labels\.csv")
    assert get_labels(manifest) == {"p/0.png": "a", "p/1.png": "b", "q/0.png": "b", "q/1.png": "a"}


def test_sheets_are_read_if_there_are_no_class_directories(tmp_path):
    write_noise_images(tmp_path, ["train/0.png", "train/1.png", "test/0.png"])
    for split, labels in ("train", "ab"), ("test", "b"):
        rows = [json.dumps({"file_name": f"{n}.png", "label": label}) for n, label in enumerate(labels)]
        (tmp_path / split / "metadata.jsonl").write_text("\n".join(rows))
    manifest = list_valid_samples(tmp_path)
    assert get_labels(manifest) == {"train/0.png": "a", "train/1.png": "b"}
    assert [(s.files, s.label) for s in manifest.test.samples] == [((tmp_path / "test/0.png",), "b")]


@pytest.mark.parametrize("header", ["mask_path", "roi"])
def test_a_column_of_masks_is_a_channel_only_on_request(tmp_path, header):
    write_noise_images(tmp_path, ["0.png", "1.png"])
    write_image(tmp_path / "m.png", MASK)
    rows = [("img_path", header, "label"), ("0.png", "m.png", "a"), ("1.png", "m.png", "b")]
    omitted, joined = follow_advice(write_rows(tmp_path / "t.csv", *rows), f"{header} may hold masks")
    assert omitted.samples[0].files == (tmp_path / "0.png",)
    assert joined.samples[0].files == (tmp_path / "0.png", tmp_path / "m.png")


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}.png", "{}_lesion.png"),
        ("{}.png", "roi{}.png"),
        ("p1_slice{}.png", "p1_slice{}_roi.png"),
        ("{}_rgb.jpg", "{}_fg.png"),
        ("x{}.png", "x{}_1stHO.png"),
        ("{}_eye.png", "{}_manual1.png"),
    ],
)
def test_masks_with_any_affix_are_skipped(tmp_path, image, mask):
    names = [f"{'ab'[index % 2]}/{image.format(index)}" for index in range(6)]
    for index in range(6):
        write_image(tmp_path / "ab"[index % 2] / mask.format(index), MASK)
    assert get_labels(list_valid_samples(write_noise_images(tmp_path, names))) == {n: n[0] for n in names}
    assert len(list_valid_samples(tmp_path, stack=".+mask|.+").samples) == 12


@pytest.mark.parametrize("mask", ["outlines/x{}.png", "masks/x{}_mask.png"])
def test_a_directory_of_masks_is_a_class_only_on_request(tmp_path, mask):
    names = [f"{'ab'[index % 2]}/x{index}.png" for index in range(4)]
    for index in range(4):
        write_image(tmp_path / mask.format(index), MASK)
    omitted, included = follow_advice(write_noise_images(tmp_path, names), "may hold the masks")
    assert get_labels(omitted) == {name: name[0] for name in names}
    assert set(get_labels(included).values()) == {"a", "b", mask.partition("/")[0]}


def test_a_class_of_silhouettes_is_not_a_set_of_masks(tmp_path):
    for index in range(4):
        write_image(tmp_path / f"shape/shape_{index}.png", MASK)
        write_image(tmp_path / f"photo/photo_{index}.png", make_noise(index))
    assert len(list_valid_samples(tmp_path).samples) == 8


@pytest.mark.parametrize("labels", [["green", "yellow", "yellow green"], list(map(str, range(1, 21)))])
def test_labels_that_look_like_lists_or_measurements_can_be_confirmed(tmp_path, labels):
    expected = {f"{index}.png": label for index, label in enumerate(labels)}
    sheet = write_rows(write_noise_images(tmp_path, expected) / "t.csv", ("file", "label"), *expected.items())
    for options in {}, {"label_column": "label"}:
        [manifest] = follow_advice(sheet, "is not supported", **options)
        assert get_labels(manifest) == expected


def test_the_command_for_coco_writes_a_sheet(tmp_path):
    root = write_noise_images(tmp_path / "it's", ["images/x.png", "images/y.png"])
    content = {
        "images": [{"id": 7, "file_name": "x.png"}, {"id": 8, "file_name": "y.png"}],
        "categories": [{"id": 1, "name": "Zoë"}, {"id": 2, "name": "b, c"}],
        "annotations": [{"image_id": image, "category_id": name} for image, name in [(7, 2), (8, 1), (8, 1)]],
    }
    (root / "instances.json").write_text(json.dumps(content, indent=1))
    for data in root, root / "instances.json":
        with pytest.raises(InputError, match="COCO") as error:
            list_valid_samples(data)
    subprocess.run([sys.executable, *shlex.split(str(error.value).splitlines()[-1])[1:]], check=True)
    for data in root, root / "labels.csv":
        assert get_labels(list_valid_samples(data)) == {"images/x.png": "b, c", "images/y.png": "Zoë"}


def test_batches_next_to_coco_annotations_are_classes_only_on_request(tmp_path):
    write_noise_images(tmp_path, ["batch_1/x.png", "batch_2/y.png"])
    (tmp_path / "annotations.json").write_text(json.dumps({"images": [], "annotations": []}))
    with pytest.raises(InputError, match=r"--exclude 'annotations\.json'.*COCO"):
        list_valid_samples(tmp_path)
    assert len(list_valid_samples(tmp_path, exclude="annotations.json").samples) == 2


def test_cvat_is_told_to_export_class_directories(tmp_path):
    (write_noise_images(tmp_path / "xml", ["images/x.png"]) / "annotations.xml").write_text("<annotations/>")
    with pytest.raises(InputError, match=r"In CVAT, export .* ImageNet"):
        list_valid_samples(tmp_path / "xml")
    archive = shutil.make_archive(
        tmp_path / "e", "zip", write_noise_images(tmp_path / "e", ["a/x.png", "b/y.png"])
    )
    assert get_labels(list_valid_samples(tmp_path / archive)) == {"a/x.png": "a", "b/y.png": "b"}
