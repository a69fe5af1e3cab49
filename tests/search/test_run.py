"""End-to-end tests of the commands, with a real Ray instance."""

import csv
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import f1_score

from ensemble.inference.classifier import Classifier
from tasks.data.dataset import load_dataset
from tasks.discovery.layout import Layout
from tasks.discovery.scan import list_samples
from tasks.runtime.device import get_default_device, use_mixed_precision

VOTERS = "elm", "rvfl", "snn"
RECIPES = """
[recipes.tuned]
neck = 16
heads = ["linear", "elm", "rvfl", "snn", "vote"]
[recipes.frozen]
frozen = true
heads = ["ridge"]
"""


@pytest.fixture(scope="module")
def completed_search(command, stripes, write_stripes, tiny, tmp_path_factory):
    directory = tmp_path_factory.mktemp("job")
    (directory / "settings.toml").write_text('positive = "RED"' + tiny.read_text() + RECIPES)
    for path in list(write_stripes(directory / "test", each=15, seed=1).glob("*/*")):
        path.rename(path.with_name(f"p9{path.name[2:]}" if path.name[1] < "3" else f"p8{path.name[2:]}"))
    flags = (
        "--config",
        directory / "settings.toml",
        "--groups",
        r"p\d",
        "--seeds",
        2,
        "--test",
        directory / "test",
    )
    result = command("search.run", stripes, "--out", directory / "run", *flags, ray=True)
    assert result.returncode == 0, result.stderr
    return SimpleNamespace(directory=directory, flags=flags, result=result)


@pytest.fixture
def run_directory(completed_search, tmp_path):
    return shutil.copytree(completed_search.directory / "run", tmp_path / "run")


def read_mtimes(run_directory):
    return {
        file.name: file.stat().st_mtime_ns
        for file in [*run_directory.glob("logits/*"), *run_directory.glob("weights/*")]
    }


def test_logits_open_as_one_table_with_one_row_for_each_member_and_sample(run_directory):
    table = pd.read_parquet(run_directory / "logits")
    assert " ".join(table) == "member sample label logits fold group colorization backbone seed head"
    assert table.groupby(["member", "sample"]).size().tolist() == [1] * (2 * 6 * 48)
    assert (table.groupby("group")["fold"].nunique() == 1).all()
    assert list(pd.read_parquet(run_directory / "samples.parquet")) == ["sample", "label", "group", "fold"]
    assert json.loads(pq.read_schema(next(run_directory.glob("logits/*"))).metadata[b"classes"]) == [
        "blue",
        "red",
    ]


def test_a_frozen_backbone_is_stored_once(run_directory):
    large_files = [file.name for file in run_directory.glob("weights/*") if file.stat().st_size > 10**6]
    assert len(large_files) == 2 * 2 + 1
    assert "resnet18-pretrained.safetensors" in large_files


def test_results_go_to_standard_output_and_progress_to_standard_error(completed_search):
    result = completed_search.result
    assert result.stdout.startswith("Macro F1, cross-validated")
    assert "8 of 8 trials" in result.stderr


def test_predict_reproduces_the_stored_test_score(command, completed_search, run_directory, tmp_path):
    assert (
        command(
            "ensemble.predict",
            run_directory,
            completed_search.directory / "test",
            "--out",
            tmp_path / "p.csv",
        ).returncode
        == 0
    )
    rows = list(csv.DictReader((tmp_path / "p.csv").read_text().splitlines()))
    assert list(rows[0])[:5] == ["sample", "prediction", "confidence", "p_blue", "p_red"]
    labels = [row["sample"].split("/")[0] for row in rows]
    test = json.loads((run_directory / "ensemble.json").read_text())["test"]
    assert test["score"] == pytest.approx(
        f1_score(labels, [row["prediction"] for row in rows], average="macro")
    )
    assert test["samples"] == 30
    assert 0.5 < test["low"] < test["score"] <= test["high"]
    stored = pd.read_csv(run_directory / "test.csv")
    pd.testing.assert_frame_equal(stored[list(rows[0])], pd.read_csv(tmp_path / "p.csv"), atol=1e-5)
    assert test["score"] > 0.8


def compute_tolerance(logits):
    """Return the absolute tolerance that keeps half the significant digits of a trial's arithmetic.

    Prediction uses float32 with fused batch norms. A trial uses bfloat16 where the device supports it.
    """
    device = get_default_device()
    with use_mixed_precision(device):
        dtype = torch.bfloat16 if torch.is_autocast_enabled(device.type) else torch.float32
    return torch.finfo(dtype).eps ** 0.5 * max(1, abs(logits).max())


def count_near_ties(voter_logits):
    """Return, for each sample, how many voters have their top two logits within rounding error."""
    margins = [np.diff(np.sort(logits)[:, -2:])[:, 0] for logits in voter_logits]
    return sum(
        margin < 2 * compute_tolerance(logits) for margin, logits in zip(margins, voter_logits, strict=True)
    )


def test_the_stored_fold_models_reproduce_the_stored_logits_of_every_head(command, stripes, run_directory):
    command("ensemble.select", run_directory, "--method", "average_all")
    classifier = Classifier(run_directory, torch.device("cpu"))
    dataset = load_dataset(list_samples(stripes, Layout()), classifier.shapes, classifier.record.encoding)
    table = pd.read_parquet(run_directory / "logits").set_index(["member", "sample"]).sort_index()
    assert len(classifier.models) == 4
    checked_members = set()
    for name, models in classifier.models.items():
        heads = models.candidate.recipe.heads
        rows = {head: table.loc[f"{name}-{head}"].loc[dataset.ids] for head in heads}
        expected = {head: np.stack(rows[head]["logits"]) for head in heads}
        fold_logits = models.compute_outputs(
            models.colorize_dataset(dataset), heads, classifier.device
        ).logits
        for head in heads:
            error = fold_logits[head].numpy()[rows[head]["fold"], np.arange(48)] - expected[head]
            if head == "vote":
                # The integer part of a logit is a vote count. Only a voter with a near tie may change it.
                changed_votes = error.round()
                assert (
                    abs(changed_votes).max(1) <= count_near_ties([expected[voter] for voter in VOTERS])
                ).all()
                error -= changed_votes
            assert abs(error).max() < compute_tolerance(expected[head]), head
            checked_members.add(f"{name}-{head}")
    assert checked_members == set(table.index.unique("member"))


def test_a_positive_class_adds_a_table_to_the_paper_file(run_directory):
    assert "## red against the rest" in (run_directory / "paper.md").read_text()


def test_a_rerun_trains_nothing_and_test_data_does_not_affect_the_ensemble(
    command, stripes, completed_search, run_directory
):
    before = read_mtimes(run_directory)
    ensemble = (run_directory / "ensemble.json").read_text()
    (run_directory / "ensemble.json").unlink()
    assert (
        command("search.run", stripes, "--out", run_directory, *completed_search.flags[:-2]).returncode == 0
    )
    assert read_mtimes(run_directory) == before
    assert json.loads((run_directory / "ensemble.json").read_text()) == json.loads(ensemble) | {"test": None}


def test_damaged_trials_are_retrained_and_more_seeds_extend_the_run(
    command, stripes, completed_search, run_directory
):
    before = read_mtimes(run_directory)
    damaged = min(run_directory.glob("logits/*s0-fold0*")), min(run_directory.glob("weights/*s1-fold1*"))
    for file in damaged:
        file.write_bytes(file.read_bytes()[:-20])
    assert (
        command(
            "search.run", stripes, "--out", run_directory, *completed_search.flags, "--seeds", 3
        ).returncode
        == 0
    )
    after = read_mtimes(run_directory)
    assert {name.split(".")[0] for name in before if after[name] != before[name]} == {
        file.stem for file in damaged
    }
    assert pd.read_parquet(run_directory / "logits").groupby("member").size().tolist() == [48] * 18


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (
            lambda data: [path.unlink() for path in data.glob("*/p[0-3]*")],
            [],
            "blue (16 of 24), red (16 of 24)",
        ),
        (lambda data: None, ["--folds", 3], "it has 2 folds, not 3"),
        (lambda data: None, ["--seed", 3], "its folds have the seed 0, not 3"),
        (lambda data: None, ["--groups", r"^\w+"], "with changed groups"),
    ],
)
def test_changed_data_or_folds_are_rejected_with_the_difference(
    command, stripes, completed_search, run_directory, tmp_path, change, flags, message
):
    data = shutil.copytree(stripes, tmp_path / "data")
    change(data)
    before = read_mtimes(run_directory), (run_directory / "samples.parquet").read_bytes()
    result = command("search.run", data, "--out", run_directory, *completed_search.flags, *flags)
    assert result.returncode == 2
    assert message in result.stderr
    assert (read_mtimes(run_directory), (run_directory / "samples.parquet").read_bytes()) == before


def test_a_failed_candidate_is_reported_and_the_others_complete(command, stripes, tiny, tmp_path):
    settings = tmp_path / "settings.toml"
    settings.write_text(tiny.read_text() + '[recipes.good]\n[recipes.bad]\nrate = 1e30\noptimizer = "sgd"')
    result = command("search.run", stripes, "--out", tmp_path / "run", "--config", settings)
    assert result.returncode == 1
    assert "is missing: training diverged" in result.stderr
    assert "1 of 1 members kept" in result.stdout


def test_predict_scores_no_training_image_and_escapes_csv_formulas(command, stripes, run_directory, tmp_path):
    data = shutil.copytree(stripes, tmp_path / "data")
    (data / "red/p0_0.png").rename(tmp_path / "=1+1.png")
    result = command("ensemble.predict", run_directory, data, "--out", tmp_path / "p.csv")
    assert "of training samples: 47 samples" in result.stdout
    assert "F1" not in result.stdout
    command("ensemble.predict", run_directory, tmp_path / "=1+1.png", "--out", tmp_path / "p.csv")
    assert (tmp_path / "p.csv").read_text().splitlines()[1].startswith("'=1+1.png,")


def test_a_rejected_command_leaves_the_run_directory_unchanged(
    command, stripes, write_stripes, completed_search, run_directory, tmp_path
):
    shutil.rmtree(run_directory / "weights")
    before = read_mtimes(run_directory), (run_directory / "run.json").read_text()
    for data, flags in (
        (stripes, ["--backbones", "resnet81"]),
        (write_stripes(tmp_path / "other", seed=5), []),
    ):
        assert (
            command(
                "search.run", data, "--out", run_directory, *completed_search.flags, "--metric", "mcc", *flags
            ).returncode
            == 2
        )
        assert (read_mtimes(run_directory), (run_directory / "run.json").read_text()) == before


def test_sheet_ids_columns_and_groups_reach_logits_and_predictions(command, stripes, tiny, tmp_path):
    (tmp_path / "images").mkdir()
    ids = ["007", "07", "7", *map(str, range(100, 145))]
    rows = ["Bild;Art;Farbe;Spender"]
    for name, file in zip(ids, sorted(stripes.glob("*/*")), strict=True):
        shutil.copy(file, tmp_path / f"images/{name}.png")
        rows.append(f"{name};{file.parent.name};x;{file.name[:2]}")
    table_path = tmp_path / "labels.csv"
    run_directory = tmp_path / "run"
    table_path.write_text("\n".join(rows))
    flags = "--path-column", "Bild", "--label-column", "Art", "--groups", "Spender", "--test", stripes
    assert command("search.run", table_path, "--out", run_directory, "--config", tiny, *flags).returncode == 0
    assert {
        name.rsplit("/")[-1].removesuffix(".png")
        for name in pd.read_parquet(run_directory / "logits")["sample"]
    } == set(ids)
    assert (
        "of training samples: 48"
        in command("ensemble.predict", run_directory, table_path, "--out", tmp_path / "p.csv").stdout
    )
