"""Channels are matched by name, and DICOM slices are ordered by position."""

import re

import numpy as np
import pytest

from tasks.data.dataset import load_dataset
from tasks.discovery.layout import Layout
from tasks.discovery.scan import list_samples
from tasks.grouping.inference import infer_groups
from tasks.runtime.errors import InputError
from tests.tasks.discovery.test_ambiguity import write_rows
from tests.tasks.formats.readers.test_dicom import write_dicom
from tests.tasks.image_files import NATIVE_SHAPE, load_data, make_noise, write_noise_images


def write_channel_table(root, channels, labels="ab"):
    rows = [[*(f"{label}/f_{channel}.png" for channel in channels), label] for label in labels]
    return write_rows(root / "sheet.csv", [*(f"FileName_{channel}" for channel in channels), "label"], *rows)


@pytest.fixture
def training(tmp_path):
    write_noise_images(
        tmp_path, [f"{label}/f_{name}.png" for label in "ab" for name in ("DNA", "Actin", "ER")]
    )
    return load_data(write_channel_table(tmp_path, ["DNA", "Actin"]))


@pytest.mark.parametrize("purpose", ["prediction", "test", "update"])
@pytest.mark.parametrize("channels", [["Actin", "DNA"], ["ER", "Actin", "DNA"], None])
def test_columns_and_files_are_matched_to_the_channels_of_the_run(tmp_path, training, purpose, channels):
    data = write_channel_table(tmp_path, channels) if channels else tmp_path
    layout = Layout() if channels else Layout(stack="(f)_", exclude=["*ER.png", "*.csv"])
    keyword = "stored_encoding" if purpose == "update" else "encoding"
    manifest = list_samples(data, layout, labelled=purpose != "prediction", **{keyword: training.encoding})
    assert sorted(load_dataset(manifest, []).digests) == training.digests


def test_channels_with_other_names_stop_until_they_are_confirmed(tmp_path, training):
    path = write_channel_table(tmp_path, ["ER", "DNA"])
    with pytest.raises(InputError, match="has the frames er, dna; the run has dna, actin") as error:
        load_dataset(list_samples(path, Layout(), encoding=training.encoding), [])
    for channels in re.findall("--channels '(.+?)'", str(error.value))[0], "DNA,ER":
        manifest = list_samples(path, Layout(channels=channels), encoding=training.encoding)
        assert not manifest.diagnostics.problems
        assert [file.stem[2:].lower() for file in manifest.samples[0].files] == channels.lower().split(",")


def write_series(directory, length, seed, orientation=(1, 0, 0, 0, 1, 0), axis=2):
    """Write slices whose top left value is their index by position. Names and numbers are shuffled."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    for index, number in enumerate(np.random.default_rng(seed).permutation(length)):
        values = make_noise([seed, index], 8, 8, dtype=np.uint16)
        values[0, 0] = index
        elements = {
            "SeriesInstanceUID": f"2.25.{seed}",
            "InstanceNumber": int(number),
            "ImageOrientationPatient": list(orientation),
            "ImagePositionPatient": [2.5 * index - 5 if dimension == axis else 1 for dimension in range(3)],
        }
        write_dicom(directory / f"{number:03}.dcm", values, **elements)


@pytest.mark.parametrize(("orientation", "axis"), [((1, 0, 0, 0, 1, 0), 2), ((0, 1, 0, 0, 0, 1), 0)])
def test_dicom_slices_are_channels_in_order_of_position(tmp_path, orientation, axis):
    for seed, label in enumerate("aab"):
        write_series(tmp_path / label / f"case{seed}", 5, seed, orientation, axis)
    dataset = load_data(tmp_path)
    assert dataset.encoding.kind == "channels"
    assert dataset.stacks[NATIVE_SHAPE][:, :, 0, 0].tolist() == [[0, 1, 2, 3, 4]] * 3


def test_dicom_series_are_resampled_to_the_depth_of_the_run(tmp_path):
    for length, label in zip((2, 4, 8), "aab", strict=True):
        write_series(tmp_path / label / f"case{length}", length, length)
    dataset = load_data(tmp_path)
    assert sorted(dataset.stacks[NATIVE_SHAPE][:, :, 0, 0].tolist()) == [
        [0, 0, 1, 1],
        [0, 1, 2, 3],
        [1, 3, 5, 7],
    ]
    manifest = list_samples(tmp_path / "b/case8", Layout(), labelled=False, encoding=dataset.encoding)
    assert load_dataset(manifest, [], dataset.encoding).digests[0] in dataset.digests
    assert len(load_data(tmp_path, subfolders="images").ids) == 14


def test_a_row_may_name_the_patient_above_a_series_and_a_series_may_have_one_slice(tmp_path):
    for length in 1, 3:
        write_series(tmp_path / "a" / f"case{length}", length, length)
    write_series(tmp_path / "b/P7/study/series", 3, 7)
    expected = [[0, 0, 0], [0, 1, 2], [0, 1, 2]]
    assert sorted(load_data(tmp_path).stacks[NATIVE_SHAPE][:, :, 0, 0].tolist()) == expected
    sheet = write_rows(tmp_path / "t.csv", ("id", "label"), ("case1", "a"), ("case3", "a"), ("P7", "b"))
    assert sorted(load_data(sheet).stacks[NATIVE_SHAPE][:, :, 0, 0].tolist()) == expected


def test_a_placeholder_patient_id_is_no_group(tmp_path):
    for index in range(30):
        patient = "Anonymous" if index < 20 else f"P{index // 2}"
        write_dicom(tmp_path / "ab"[index % 2] / f"{index}.dcm", make_noise(index), PatientID=patient)
    dataset, _ = infer_groups(load_data(tmp_path), 3, use_metadata=True)
    assert len(set(dataset.groups)) == 25
