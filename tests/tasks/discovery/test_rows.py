"""Selecting the rows of a sheet, and the files that they name."""

import json

import pytest

from tasks.discovery.layout import Layout
from tasks.discovery.scan import list_samples
from tasks.formats.encoding import Encoding
from tasks.runtime.errors import InputError
from tests.tasks.discovery.test_ambiguity import follow_advice, get_labels, list_valid_samples, write_rows
from tests.tasks.image_files import write_noise_images

ENCODING = Encoding(channels=3, bits=8, kind="image")


@pytest.fixture
def sheet(tmp_path):
    write_noise_images(tmp_path, [f"{index}.png" for index in range(6)])
    rows = [(index, "ab"[index % 2], "xyz"[index // 2], index % 3) for index in range(6)]
    return write_rows(tmp_path / "t.csv", ("id", "label", "stain", "fold"), *rows)


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (["stain=x"], "01"),
        (["stain=x", "Stain=z"], "0145"),
        (["stain!=y", "label=a"], "04"),
        (["none"], "012345"),
    ],
)
def test_where_selects_rows_and_counts_the_others(sheet, where, expected):
    manifest = list_valid_samples(sheet, where=where)
    assert "".join(sample.id[0] for sample in manifest.samples) == expected
    assert list(manifest.diagnostics.skipped.values()).count("does not match --where") == 6 - len(expected)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        *((text, "is not COLUMN=VALUE") for text in ("stain", "fold>=1", "fold==1")),
        ("dye=x", "'dye' is not a column"),
        ("stain=X", "has only 'x', 'y'"),
    ],
)
def test_invalid_where_error_states_the_cause(sheet, where, message):
    with pytest.raises(InputError, match=message):
        list_valid_samples(sheet, where=where)


def test_where_matches_every_spelling_of_a_value(sheet):
    doses = ["1.5", "1.50", '"1,5"', "15e-1", "\uff11.\uff15", "15"]
    write_rows(sheet, ("id", "label", "dose"), *((index, "a", dose) for index, dose in enumerate(doses)))
    assert list(get_labels(list_valid_samples(sheet, where="dose!=1.5"))) == ["5.png"]


def test_new_data_follows_the_columns_of_the_run_that_it_has(sheet):
    training = list_valid_samples(sheet, label_column="stain", where=["label=a"]).description
    other = write_rows(sheet.with_name("new.csv"), ("file", "stain"), (1, "x"))
    for path, expected in (sheet, {"0.png": "x", "2.png": "y", "4.png": "z"}), (other, {"1.png": "x"}):
        assert get_labels(list_samples(path, Layout(), labelled=False, training=training)) == expected
        test_layout = Layout(label_column="stain", where=["label=a"])
        assert get_labels(list_samples(path, test_layout, encoding=ENCODING)) == expected


def test_new_data_prefers_its_own_paths_to_an_inferred_id_column(sheet):
    training = list_valid_samples(sheet).description
    write_rows(sheet, ("id", "file"), (1, "4.png"))
    assert get_labels(list_samples(sheet, Layout(), labelled=False, training=training)) == {"4.png": None}


def test_a_label_column_has_no_other_role(sheet):
    manifest = list_valid_samples(sheet, label_column="fold")
    assert [(sample.label, sample.fold) for sample in manifest.samples] == [(name, None) for name in "012012"]


def test_any_column_can_name_the_test_split(sheet):
    manifest = list_valid_samples(sheet, test_split="stain=z")
    assert (len(manifest.samples), list(get_labels(manifest.test))) == (4, ["4.png", "5.png"])


def test_an_unknown_value_of_a_split_column_stops(sheet):
    write_rows(sheet, ("id", "label", "split"), (0, "a", "train"), (1, "b", "train"), (2, "a", "dev"))
    tested, merged, omitted = follow_advice(sheet, "dev is not train, val or test")
    assert (list(get_labels(tested.test)), len(merged.samples), len(omitted.samples)) == (["2.png"], 3, 2)


@pytest.mark.parametrize(("header", "test_name"), [("fold", "test"), ("Usage", "PublicTest")])
def test_a_column_of_split_names_gives_the_splits_under_any_header(sheet, header, test_name):
    write_rows(sheet, ("id", "label", header), (0, "a", "Training"), (1, "b", "val"), (2, "a", test_name))
    manifest = list_valid_samples(sheet)
    assert [(sample.id, sample.fold) for sample in manifest.samples] == [("0.png", None), ("1.png", None)]
    assert get_labels(manifest.test) == {"2.png": "a"}


def test_nested_objects_are_columns_and_stay_available(sheet):
    rows = [{"image": {"path": f"{n}.png", "width": 8}, "tag": {"name": "ab"[n]}} for n in range(2)]
    (path := sheet.with_suffix(".jsonl")).write_text("\n".join(map(json.dumps, rows)))
    manifest = list_valid_samples(path, label_column="tag.name")
    assert get_labels(manifest) == {"0.png": "a", "1.png": "b"}
    assert manifest.samples[1].cells == {"image.path": "1.png", "image.width": "8", "tag.name": "b"}


@pytest.mark.parametrize(
    "cell",
    [
        "/data/local-files/?d=images/{}%20x.png",
        "/data/local-files/?d=home%5Cann%5Cimages%5C{}%20x.png",
        "/data/upload/3/0a1b2c3d-{}%20x.png",
        "http://localhost:8080/data/upload/3/0a1b2c3d-{}%20x.png",
        "s3://bucket/images/{}%20x.png",
        "https://example.org/images/{}%20x.png?signature=1",
    ],
)
@pytest.mark.parametrize("suffix", [".jsonl", ".json"])
def test_label_studio_paths_name_local_files(tmp_path, cell, suffix):
    write_noise_images(tmp_path, ["images/0 x.png", "images/1 x.png"])
    rows = [{"id": 9 - index, "image": cell.format(index), "choice": "ab"[index]} for index in range(2)]
    path = tmp_path / f"export{suffix}"
    path.write_text(json.dumps(rows) if suffix == ".json" else "\n".join(map(json.dumps, rows)))
    assert get_labels(list_valid_samples(path)) == {"images/0 x.png": "a", "images/1 x.png": "b"}


def test_other_cells_of_a_row_tell_equal_file_names_apart(tmp_path):
    write_noise_images(tmp_path, ["a/0.png", "b/0.png"])
    path = write_rows(tmp_path / "t.csv", ("filename", "class"), ("0.png", "b"), ("0.png", "a"))
    assert get_labels(list_valid_samples(path)) == {"a/0.png": "a", "b/0.png": "b"}


def test_a_row_may_name_a_directory_of_separate_images(tmp_path):
    names = [f"s{study}/{view}.png" for study in range(6) for view in range(2 + study % 2)]
    rows = [(f"s{study}/", "ab"[study // 3]) for study in range(6)]
    path = write_rows(write_noise_images(tmp_path, names) / "t.csv", ("path", "label"), *rows)
    samples = list_valid_samples(path, subfolders="images").samples
    assert [(sample.id, sample.group) for sample in samples] == [(name, name[:2]) for name in names]
