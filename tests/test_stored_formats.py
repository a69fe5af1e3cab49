"""The files of earlier releases stay readable, and their runs resume and update.

Commit a7e5971 made fixtures/format-1.tar.xz from synthetic images and a randomly initialized backbone:

    search.run train --config grid.toml --weights backbone.safetensors --test new --out grid
    search.run train --config budgeted.toml --weights backbone.safetensors --out budgeted
    ensemble.export grid --out bundle
    ensemble.predict grid new --out predictions.csv --by '^(\\w+)/' --min-confidence 0.5
    ensemble.predict budgeted new --out budgeted.csv
    ensemble.select grid --out selected.json
    tasks.colorize new/red/0.png --out colorized
    tasks.check DATA --pictures preview.png

Commit 20a1dd0 made fixtures/format-2.tar.xz with the first five commands, but no --by or --min-confidence.
Each ray.log is left out, and the path of the data is made relative. Never regenerate an archive.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import safetensors.numpy


@pytest.fixture(autouse=True, params=[1, 2])
def stored_format(request, tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / f"fixtures/format-{request.param}.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    return request.param


def assert_same_predictions(path, expected):
    actual = pd.read_csv(path)
    columns = ["sample", "prediction", "confidence", "p_blue", "p_red"]
    pd.testing.assert_frame_equal(actual[columns], expected[columns], atol=1e-4)
    assert ("ood_score" in actual) == ("ood_score" in expected)


def read_trials(run):
    return {path: path.read_bytes() for name in ("logits", "weights") for path in Path(run, name).iterdir()}


@pytest.mark.parametrize(
    ("source", "out"),
    [("grid", "predictions.csv"), ("bundle", "predictions.csv"), ("budgeted", "budgeted.csv")],
)
def test_predictions_are_the_same(command, source, out):
    expected = pd.read_csv(out)
    assert command("ensemble.predict", source, "new", "--out", out).returncode == 0
    assert_same_predictions(out, expected)


@pytest.mark.parametrize("run", ["grid", "budgeted"])
def test_a_run_resumes_without_training(command, run):
    trials = read_trials(run)
    flags = "--config", f"{run}.toml", "--weights", "backbone.safetensors", "--test", "new"
    for _ in range(2):
        result = command("search.run", "train", "--out", run, *flags)
        assert result.returncode == 0, result.stderr
    assert read_trials(run) == trials
    assert command("ensemble.predict", run, "new", "--out", "resumed.csv").returncode == 0
    assert_same_predictions(Path(run, "test.csv"), pd.read_csv("resumed.csv"))


@pytest.mark.parametrize("run", ["grid", "budgeted"])
def test_a_run_is_updated_from_its_stored_networks_and_features(command, stored_format, run):
    stored_folds = pd.read_parquet(Path(run, "samples.parquet")).set_index("sample")["fold"]
    members = set(pd.read_parquet(Path(run, "logits"))["member"])
    shutil.copy("new/red/0.png", "train/red/added.png")
    flags = "--config", f"{run}.toml", "--weights", "backbone.safetensors"
    result = command("search.run", "train", "--out", run, *flags)
    assert (result.returncode, "1 added" in result.stdout) == (0, True), result.stderr
    folds = pd.read_parquet(Path(run, "samples.parquet")).set_index("sample")["fold"]
    assert folds[stored_folds.index].equals(stored_folds)
    assert pd.read_parquet(Path(run, "logits"))["member"].value_counts().to_dict() == dict.fromkeys(
        members, 17
    )
    if stored_format == 2:
        shards = map(safetensors.numpy.load_file, Path(run).glob("features/*.safetensors"))
        assert [len(shard["pixels"]) for shard in shards if "weights" in shard] == [1]


@pytest.mark.parametrize("stored_format", [1], indirect=True)
@pytest.mark.parametrize(
    ("arguments", "output"),
    [
        ("ensemble.predict grid train --by ^(blue|red)", "predictions-counts.csv"),
        ("ensemble.select budgeted --out selected.json", "selected.json"),
        ("ensemble.export budgeted --out bundle", "bundle/ensemble.json"),
    ],
)
def test_an_earlier_output_is_replaced(command, arguments, output):
    before = Path(output).read_bytes()
    result = command(*arguments.split())
    assert result.returncode == 0, result.stderr
    assert Path(output).read_bytes() != before


@pytest.mark.parametrize("stored_format", [1], indirect=True)
def test_a_search_keeps_user_files_that_it_does_not_write(command):
    for name in "test.csv", "paper.md":
        Path("budgeted", name).write_text("path,label\na.png,red\n")
    flags = "--config", "budgeted.toml", "--weights", "backbone.safetensors"
    assert command("search.run", "train", "--out", "budgeted", *flags).returncode == 0
    for name in "test.csv", "paper.md":
        assert Path("budgeted", name).read_text() == "path,label\na.png,red\n"
