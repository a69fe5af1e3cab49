import json
import shutil
import subprocess
import sys
from unittest.mock import patch

import pytest

from ensemble.export import export_bundle

# Runs `python -m ensemble.predict`, and fails it at any import of the search or use of a socket.
ISOLATED_PREDICT_SCRIPT = """
import os, runpy, sys
def guard(event, details):
    is_search = event == "import" and details[0].partition(".")[0] in ("ray", "optuna", "search")
    if is_search or event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        print(event, details[0], file=sys.stderr, flush=True)
        os._exit(9)
sys.addaudithook(guard)
runpy.run_module("ensemble.predict", run_name="__main__")
"""


@pytest.fixture
def run(image_run, tmp_path):
    return shutil.copytree(image_run, tmp_path / "run")


def read_files(directory):
    return {file.relative_to(directory): file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def update_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_a_moved_bundle_predicts_like_its_run_without_it_ray_or_a_network(
    command, run, image_directories, tmp_path, monkeypatch
):
    command("ensemble.predict", run, image_directories[1], "--out", tmp_path / "run.csv")
    assert "4 members" in command("ensemble.export", run, "--out", tmp_path / "bundle").stdout
    shutil.rmtree(run)
    moved = (tmp_path / "bundle").rename(tmp_path / "moved")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "no-cache"))
    arguments = moved, image_directories[1], "--out", tmp_path / "moved.csv"
    subprocess.run([sys.executable, "-c", ISOLATED_PREDICT_SCRIPT, *arguments], check=True)
    assert (tmp_path / "moved.csv").read_text() == (tmp_path / "run.csv").read_text()
    result = command("ensemble.predict", moved, image_directories[0], "--out", tmp_path / "train.csv")
    assert "of training samples: 48 samples" in result.stdout


def test_a_bundle_contains_only_selected_weights_and_no_paths_or_sample_names(
    run, image_directories, tmp_path
):
    assert str(image_directories[1]) in (run / "run.json").read_text()
    export_bundle(run, tmp_path / "bundle")
    files = read_files(tmp_path / "bundle")
    weights = {file.name for file in files if file.parent.name == "weights"}
    assert weights == {file.name for file in (run / "weights").iterdir() if "-s7-" not in file.name}
    for text in str(image_directories[1].parent), str(tmp_path), "p0_0":
        assert not any(text.encode() in content for content in files.values())


def test_an_earlier_bundle_is_replaced_even_by_itself(run, tmp_path):
    (out := tmp_path / "bundle").mkdir()
    export_bundle(run, out)
    update_json(run / "ensemble.json", members=json.loads((run / "ensemble.json").read_text())["members"][:1])
    export_bundle(run, out)
    before = read_files(out)
    export_bundle(out, out)
    assert len(list((out / "weights").iterdir())) == 2
    assert read_files(out) == before


def test_nothing_but_a_bundle_is_replaced(command, run, tmp_path):
    export_bundle(run, tmp_path / "bundle")
    (tmp_path / "bundle/notes.txt").write_text("mine")
    before = read_files(tmp_path)
    for out, message in {
        run: "is not a bundle",
        run / "run.json": "is not a bundle",
        tmp_path: "is not a bundle",
        tmp_path / "bundle": "contains notes.txt",
    }.items():
        result = command("ensemble.export", run, "--out", out)
        assert (result.returncode, message in result.stderr) == (2, True)
    assert read_files(tmp_path) == before


def test_a_failed_export_leaves_the_earlier_bundle(command, run, tmp_path):
    export_bundle(run, tmp_path / "bundle")
    before = read_files(tmp_path)
    with patch("os.fsync", side_effect=OSError("No space left on device")):
        assert command("ensemble.export", run, "--out", tmp_path / "bundle").returncode == 2
    assert read_files(tmp_path) == before


def iter_error_messages(command, directory, data, tmp_path):
    for arguments in ("ensemble.predict", directory, data), ("ensemble.export", directory):
        result = command(*arguments, "--out", tmp_path / "out")
        assert result.returncode == 2
        assert not (tmp_path / "out").exists()
        yield result.stderr


@pytest.mark.parametrize(
    "file", ["run/run.json", "run/ensemble.json", "b/run.json", "b/ensemble.json", "b/bundle.json"]
)
def test_a_newer_format_is_refused(command, run, image_directories, tmp_path, file):
    export_bundle(run, tmp_path / "b")
    update_json(tmp_path / file, format=99, classes="of another kind")
    for message in iter_error_messages(command, (tmp_path / file).parent, image_directories[1], tmp_path):
        assert f"{file} has format 99, which is newer" in message


@pytest.mark.parametrize("name", ["../weights/{}-linear", "{}-elm", "x"])
def test_a_member_that_the_run_lacks_is_refused(command, run, image_directories, tmp_path, name):
    first_member = json.loads((run / "ensemble.json").read_text())["members"][0]
    update_json(
        run / "ensemble.json",
        members=[first_member | {"name": name.format(first_member["name"].removesuffix("-linear"))}],
    )
    for message in iter_error_messages(command, run, image_directories[1], tmp_path):
        assert "which is not a member of this run" in message


def test_damaged_weights_are_named(command, run, image_directories, tmp_path):
    (file := next((run / "weights").glob("*-s0-fold1.*"))).write_bytes(b"cut")
    for message in iter_error_messages(command, run, image_directories[1], tmp_path):
        assert f"{file} is missing or damaged" in message
