import io
import json
import resource
import subprocess
import sys
import tempfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tasks.discovery.containers.staging import stage_containers
from tasks.runtime.errors import InputError
from tests.tasks.image_files import get_sorted_samples, load_data, make_noise

IMAGES = make_noise(0, 8, 8, 8)
LABELS = np.arange(8) % 2
EXPECTED = sorted((str(label), [image.tolist()] * 3) for label, image in zip(LABELS, IMAGES, strict=True))


def encode_png(values):
    buffer = io.BytesIO()
    Image.fromarray(values).save(buffer, "PNG")
    return buffer.getvalue()


def write_entries(path, entries):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in entries:
            archive.writestr(name, content)
    return path


def write_zip(directory, images=IMAGES, name="{label}/{index}.png", extra_entries=()):
    entries = [(name.format(label=n % 2, index=n), encode_png(image)) for n, image in enumerate(images)]
    return write_entries(directory / "set.zip", [*entries, *extra_entries])


def write_npz(directory, images=IMAGES, **arrays):
    np.savez(directory / "set.npz", **arrays or {"train_images": images, "train_labels": LABELS[:, None]})
    return directory / "set.npz"


def write_parquet(directory, images=IMAGES, name="set.parquet", **columns):
    cells = [{"bytes": encode_png(image), "path": None} for image in images]
    # The names are reversed, so that an index is not its own name.
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["1", "0"]}}}})}
    pq.write_table(
        pa.table({"image": cells, "label": 1 - LABELS} | columns, metadata=metadata), directory / name
    )
    return directory / name


def write_shards(directory):
    write_parquet(directory, IMAGES[::-1], "test-00000-of-00001.parquet")
    write_parquet(directory, name="train-00000-of-00001.parquet")
    return directory


@pytest.fixture(autouse=True)
def temporary_directory(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("staging")
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    monkeypatch.setenv("TMPDIR", str(directory))
    return directory


SHEET = "id,label\n" + "".join(f"{index},{label}\n" for index, label in enumerate(LABELS))
CONTAINERS = {
    "zip": (write_zip, "0/0.png"),
    "zip of a directory": (
        lambda path: write_zip(path, name="x\\{label}\\{index}.png", extra_entries=[("__MACOSX/x/._0", "")]),
        "0/0.png",
    ),
    "zip with a sheet": (
        lambda path: write_zip(path, name="x/img/{index}.png", extra_entries=[("x/labels.csv", SHEET)]),
        "img/0.png",
    ),
    "MedMNIST": (write_npz, "train_images/0"),
    "one-hot npz": (lambda path: write_npz(path, X=np.asfortranarray(IMAGES), y=np.eye(2)[LABELS]), "X/0"),
    "npz with a test split": (
        lambda path: write_npz(path, x_train=IMAGES, y_train=LABELS, x_test=IMAGES[:1], y_test=[0]),
        "x_train/0",
    ),
    "Parquet": (write_parquet, "0"),
    "Parquet shards": (write_shards, "train-00000-of-00001/0"),
}


@pytest.mark.parametrize("case", CONTAINERS)
def test_container_gives_its_samples_and_leaves_no_files(tmp_path, temporary_directory, case):
    write, first_id = CONTAINERS[case]
    with stage_containers():
        dataset = load_data(write(tmp_path))
    assert get_sorted_samples(dataset) == EXPECTED
    assert min(dataset.ids) == first_id
    assert not any(temporary_directory.iterdir())


def test_messages_name_the_archive_and_its_entry(tmp_path, temporary_directory, command):
    path = write_zip(tmp_path, extra_entries=[("0/bad.png", "text"), ("0/notes.txt", "")])
    result = command("tasks.check", path, "--json")
    assert json.loads(result.stdout)["skipped"] == [{"path": f"{path}/0/notes.txt", "reason": "not an image"}]
    assert f"{path}/0/bad.png" in result.stderr
    assert str(temporary_directory) not in result.stdout + result.stderr


def write_link(directory):
    entry = zipfile.ZipInfo("0/link.png")
    entry.external_attr = 0o120777 << 16
    return write_zip(directory, extra_entries=[(entry, "../..")])


def write_text(path):
    path.write_text("text")
    return path


INVALID_CONTAINERS = {
    "parent": (lambda path: write_zip(path, name="a/../../{index}.png"), "outside the archive"),
    "absolute": (lambda path: write_zip(path, name=f"{path}/{{index}}.png"), "outside the archive"),
    "Windows parent": (lambda path: write_zip(path, name="..\\{index}.png"), "outside the archive"),
    "link": (write_link, "symbolic link"),
    "not a zip file": (lambda path: write_text(path / "set.zip"), r"set\.zip cannot be extracted"),
    "no labels": (lambda path: write_npz(path, arr_0=IMAGES), "has the arrays arr_0"),
    "label count": (lambda path: write_npz(path, x=IMAGES, y=[0]), r"set\.npz/y\.npy .*Expected 8 labels"),
    "objects": (lambda path: write_npz(path, x=IMAGES, y=LABELS.astype(object)), "Python objects"),
    "multi-hot": (lambda path: write_npz(path, x=IMAGES, y=np.ones((8, 2))), "several labels"),
    "label lists": (lambda path: write_parquet(path, label=[[0, 1], [1]] * 4), "several labels"),
    "bad image": (lambda path: write_parquet(path, image=[b"\xff"] * 8), r"set\.parquet/image-row-0 is not"),
}


@pytest.mark.parametrize("case", INVALID_CONTAINERS)
def test_invalid_container_error_states_the_cause(tmp_path, temporary_directory, case):
    write, message = INVALID_CONTAINERS[case]
    path = write(tmp_path)
    with pytest.raises(InputError, match=message), stage_containers():
        load_data(path)
    assert list(tmp_path.iterdir()) == [path]
    assert not any(temporary_directory.iterdir())


@pytest.mark.parametrize("name", ["set.zip", "set.npz", "set.parquet"])
def test_excessive_expansion_is_refused_under_a_memory_limit(tmp_path, temporary_directory, name):
    path = tmp_path / name
    block = bytes(10**6)
    if name == "set.parquet":
        images = pa.DictionaryArray.from_arrays([0] * 5000, [block])
        pq.write_table(pa.table({"image": images}), path, store_schema=False, dictionary_pagesize_limit=2**30)
    else:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive, archive.open("x.npy", "w") as entry:
            entry.writelines([block] * 260)
    process = subprocess.run(
        [sys.executable, "-m", "tasks.check", path],
        capture_output=True,
        text=True,
        timeout=30,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30)),
    )
    assert process.returncode == 2
    assert "the limit is 250,000,000" in process.stderr
    assert not any(temporary_directory.iterdir())


@pytest.mark.parametrize(("write", "pattern"), [(write_zip, "7.png"), (write_npz, "7"), (write_parquet, "7")])
def test_container_is_trained_on_resumed_tested_and_predicted(
    tmp_path, temporary_directory, monkeypatch, command, write, pattern
):
    (tmp_path / "new").mkdir()
    test = write(tmp_path / "new", make_noise(1, 8, 8, 8))
    config = tmp_path / "settings.toml"
    config.write_text(f'exclude = "{pattern}"\n[recipe]\ndrop_stages = 2\n')
    flags = ["--backbones", "resnet18", "--size", 16, "--epochs", 1, "--folds", 2, "--config", config]
    arguments = [write(tmp_path), "--out", tmp_path / "run", "--test", test, *flags]
    for _ in range(2):
        result = command("search.run", *arguments)
        assert result.returncode == 0, result.stderr
    assert len((tmp_path / "run/ray.log").read_text().splitlines()) == 2  # One job for each fold.
    assert json.loads((tmp_path / "run/ensemble.json").read_text())["test"]["samples"] == 7
    result = command("ensemble.predict", tmp_path / "run", test, "--out", tmp_path / "p.csv")
    assert "Wrote 7 predictions" in result.stdout
    assert not list(temporary_directory.glob("ensemble-search-*"))
