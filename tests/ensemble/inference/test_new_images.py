"""Prediction on images of another colour mode, and on sheets that omit files."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import ensemble
from ensemble.export import export_bundle
from tasks.runtime.errors import InputError


def copy_as_grey(source, destination, pattern="*/*.png", mode="L"):
    shutil.copytree(source, destination)
    for file in destination.glob(pattern):
        Image.open(file).convert("L").convert(mode).save(file)
    return destination


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_colour_run_refuses_grey_files(command, image_run, image_directories, tmp_path, mode):
    grey = copy_as_grey(image_directories[1], tmp_path / "grey", mode=mode)
    result = command("ensemble.predict", image_run, grey, "--out", tmp_path / "p.csv")
    assert result.returncode == 2
    assert "The training images are in colour, but 24 samples are grey" in result.stderr
    assert not (tmp_path / "p.csv").exists()


def test_a_colour_bundle_refuses_grey_arrays_but_not_blank_ones(image_run, tmp_path):
    export_bundle(image_run, tmp_path / "bundle")
    classifier = ensemble.load(tmp_path / "bundle", gpu=False)
    with pytest.raises(InputError, match="1 sample is grey"):
        classifier.predict([np.eye(16, dtype=np.uint8)])
    assert classifier.predict_proba([np.zeros((16, 16, 3), np.uint8)]).shape == (1, 2)


def test_a_grey_run_refuses_colour(write_run, image_directories, tmp_path):
    grey = copy_as_grey(image_directories[0], tmp_path / "grey")
    classifier = ensemble.load(write_run(tmp_path / "run", grey, [{"epochs": 1}]), gpu=False)
    assert len(classifier.predict(grey)) == 48
    with pytest.raises(InputError, match=r"24 samples are in colour: .* Convert them to grey"):
        classifier.predict(image_directories[1])


def test_a_rare_grey_image_is_marked_in_any_chunk(
    command, image_run, image_directories, tmp_path, monkeypatch
):
    monkeypatch.setattr("ensemble.inference.classifier.CHUNK_VALUE_COUNT", 10_000)
    data = copy_as_grey(image_directories[1], tmp_path / "data", "=1+1/p0_0.png")
    result = command("ensemble.predict", image_run, data, "--out", tmp_path / "p.csv")
    assert "1 sample is grey: =1+1/p0_0.png" in result.stderr
    table = pd.read_csv(tmp_path / "p.csv")
    assert len(table) == 24
    assert list(table["sample"][table["outside_range"]]) == ["'=1+1/p0_0.png"]


def test_a_run_without_a_stored_mode_accepts_grey(image_run, tmp_path):
    run = shutil.copytree(image_run, tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    assert record.pop("color_mode") == "color"
    (run / "run.json").write_text(json.dumps(record))
    assert len(ensemble.load(run, gpu=False).predict([np.eye(16, dtype=np.uint8)])) == 1


def test_skipped_files_take_one_line_for_each_reason(command, image_run, image_directories, tmp_path):
    data = shutil.copytree(image_directories[1] / "<script>", tmp_path / "data")
    (data / "sheet.csv").write_text("path\np0_0.png\np1_1.png\n")
    result = command("ensemble.predict", image_run, data / "sheet.csv", "--out", tmp_path / "p.csv")
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("Skipped")]
    assert line.startswith("Skipped 10 (")
    assert line.endswith("and 8 more")
