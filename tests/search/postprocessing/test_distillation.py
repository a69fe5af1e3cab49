"""--max-ms and --distill on a completed grid, which needs no Ray."""

import json
import shutil
import threading
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.special import softmax
from sklearn.metrics import f1_score

from ensemble.artifacts.schema import Member
from search.config.settings import Settings
from search.postprocessing.interim import InterimSelector
from search.postprocessing.latency import LatencyProfiler
from search.postprocessing.student import design_student
from search.storage.backbone_store import BackboneStore
from search.storage.backend import Store
from search.storage.run_data import RunData
from search.storage.run_directory import RunDirectory
from tasks.data.dataset import load_dataset
from tasks.data.folds import assign_folds
from tasks.data.resize import Shape
from tasks.discovery.scan import list_samples
from tasks.recipe import Candidate, Recipe
from tasks.runtime.errors import InputError
from tasks.training.trainer import Trainer

GRID = """
backbones = ["resnet18"]
folds = 2
method = "average_all"
recipe = { size = 16, drop_stages = 2, epochs = 3, batch = 8 }
recipes.tuned = { turns = 2 }
recipes.frozen = { turns = 1, frozen = true, heads = ["ridge", "elm"] }
"""


@pytest.fixture(scope="module")
def dataset(stripes):
    return load_dataset(
        list_samples(stripes, Settings().layout), [Shape(side, "pad") for side in (16, 24, 32)]
    )


@pytest.fixture(scope="module")
def completed_run(command, stripes, tmp_path_factory):
    path = tmp_path_factory.mktemp("finished")
    (path / "grid.toml").write_text(GRID)
    with patch("search.pipeline.finalize_run"):
        assert command("search.run", stripes, "--out", path, "--config", path / "grid.toml").returncode == 0
    return path


@pytest.fixture
def run_path(completed_run, tmp_path):
    return shutil.copytree(completed_run, tmp_path / "run")


@pytest.fixture
def run_command(command, stripes, run_path, monkeypatch):
    monkeypatch.setattr("search.postprocessing.latency.BATCH_PIXEL_COUNTS", {"cpu": 2**12})
    common_arguments = stripes, "--out", run_path, "--config", run_path / "grid.toml", "--gpus-per-trial", 0
    return lambda *flags: command("search.run", *common_arguments, *flags)


@pytest.fixture
def disable_report(monkeypatch):
    monkeypatch.setattr("search.postprocessing.finalize.write_report", Mock())


def spy_on(monkeypatch, owner, name):
    method = getattr(owner, name)
    calls = Mock()
    monkeypatch.setattr(owner, name, lambda *arguments: calls(*arguments) and method(*arguments))
    return calls


def read_json(file):
    return json.loads(file.read_text())


def test_the_report_is_rewritten_only_with_the_runs_ensemble(run_command, run_path, command):
    assert f"The report is in {run_path}/report.html" in run_command().stdout
    first_report = (run_path / "report.html").read_text()
    assert (run_path / "pictures.parquet").exists()
    command("ensemble.select", run_path, "--max-members", 1, "--out", run_path / "other.json")
    assert (run_path / "report.html").read_text() == first_report
    command("ensemble.select", run_path, "--max-members", 1)
    assert (run_path / "report.html").read_text() != first_report


@pytest.mark.usefixtures("disable_report")
def test_latency_is_measured_on_request_and_once_per_architecture(run_command, run_path, monkeypatch):
    measure = spy_on(monkeypatch, LatencyProfiler, "_measure_pass_ms")
    assert "ms a sample" not in run_command().stdout
    assert not measure.called

    rejected = run_command("--max-ms", 1e-9)
    frozen, tuned = sorted(read_json(run_path / "run.json")["timing"]["ms"].values())
    assert rejected.returncode == 2
    assert f"Give --max-ms {frozen:g} or more" in rejected.stderr
    assert tuned / frozen == pytest.approx(2 * 2, rel=0.011)  # Folds × orientations of one measurement.

    assert f"They take {frozen:g} ms a sample" in run_command("--max-ms", frozen).stdout
    heads = {member["name"].split("-")[-1] for member in read_json(run_path / "ensemble.json")["members"]}
    assert heads == {"ridge", "elm"}
    assert f"They take {frozen + tuned:g} ms a sample" in run_command().stdout
    assert measure.call_count == 1


@pytest.mark.usefixtures("disable_report")
def test_a_student_is_trained_once_and_scored_only_on_test_data(
    run_command, run_path, command, write_stripes, tmp_path, monkeypatch
):
    fit = spy_on(monkeypatch, Trainer, "fit")
    monkeypatch.setattr("search.postprocessing.student.MAX_EPOCHS", 15)
    result = run_command("--distill")
    teacher = read_json(run_path / "ensemble.json")
    student = read_json(run_path / "distilled" / "ensemble.json")
    assert "Its score is unmeasured" in result.stdout
    assert f"{teacher['ms'] / student['ms']:.1f} times as fast" in result.stdout
    assert student["test"] is None
    assert not {"estimate", "baselines", "selection_score"} & {*student, *student["teacher"]}

    rows = pd.read_parquet(run_path / "logits").set_index(["member", "sample"])["logits"]
    order = pd.read_parquet(run_path / "samples.parquet")["sample"]
    scores = sum(
        member["weight"] * softmax(np.stack(rows[member["name"]][order]) / member["temperature"], axis=1)
        for member in teacher["members"]
    )
    _, _, targets, train_indices, *_ = fit.call_args.args
    assert targets.numpy() == pytest.approx(softmax(teacher["calibration"] * np.log(scores), 1), abs=1e-4)
    assert train_indices.tolist() == list(range(48))

    test = write_stripes(tmp_path / "test", seed=1)
    assert "unmeasured" not in run_command("--distill", "--test", test).stdout
    assert fit.call_count == 1
    moved = shutil.copytree(run_path / "distilled", tmp_path / "moved")
    assert command("ensemble.predict", moved, test, "--out", tmp_path / "p.csv").returncode == 0
    table = pd.read_csv(tmp_path / "p.csv")
    f1 = f1_score(table["sample"].str.split("/").str[0], table["prediction"], average="macro")
    assert read_json(moved / "ensemble.json")["test"]["score"] == pytest.approx(f1)
    assert f1 > 0.75

    monkeypatch.setattr("search.postprocessing.student.MAX_EPOCHS", 1)
    assert "Its score is unmeasured" in run_command("--distill", "--max-members", 1).stdout
    assert len(read_json(run_path / "distilled" / "ensemble.json")["teacher"]["members"]) == 1
    assert fit.call_count == 2
    run_command()
    assert read_json(run_path / "distilled" / "ensemble.json") == read_json(moved / "ensemble.json")


def design_with_fake_latency(dataset, backbone_store, teacher_ms, *members):
    """Design a student with fake latencies: 0.01 ms at 16 px without two stages, 0.015 ms without one."""

    def measure_latency_ms(candidate, fold_count):
        return 0.01 * (candidate.recipe.size / 16) ** 2 * (2 - candidate.recipe.drop_stages / 2)

    teacher_members = [
        Member(name=f"{member.name}-x", weight=1 / rank, temperature=1)
        for rank, member in enumerate(members, 1)
    ]
    teacher = SimpleNamespace(members=teacher_members, ms=teacher_ms)
    return design_student(
        teacher,
        list(members),
        Settings(space={"sizes": [16, 24, 32]}),
        backbone_store,
        SimpleNamespace(dataset=dataset, measure_latency_ms=measure_latency_ms),
    )


def create_candidate(colorization="rgb", backbone="resnet50", **recipe):
    return Candidate(colorization=colorization, backbone=backbone, recipe=Recipe(**recipe), seed=0)


@pytest.mark.parametrize(
    ("teacher_ms", "size", "drop_stages"), [(0.01, 16, 2), (0.16, 16, 1), (0.25, 24, 2), (100, 24, 1)]
)
def test_the_student_is_the_largest_network_ten_times_as_fast(dataset, teacher_ms, size, drop_stages):
    student = design_with_fake_latency(
        dataset, BackboneStore(pretrained={"resnet18": {}}), teacher_ms, create_candidate(size=24)
    )
    assert (student.backbone, student.recipe.size, student.recipe.drop_stages) == (
        "resnet18",
        size,
        drop_stages,
    )


def test_the_student_uses_one_view_and_class_preserving_augmentation(dataset):
    frozen = create_candidate("triples", frozen=True, heads=["ridge"], turns=1)
    tuned = create_candidate("means", turns=2, mirror=True, pose_aware=False)
    student = design_with_fake_latency(dataset, BackboneStore(pretrained={"resnet18": {}}), 1, frozen, tuned)
    assert (student.colorization, student.recipe.turns, student.recipe.mirror) == ("means", 2, True)
    assert student.recipe.pose_aware
    assert not student.recipe.test_poses


def test_offline_the_student_uses_a_backbone_of_the_run(dataset, monkeypatch):
    monkeypatch.setattr(
        "search.storage.backbone_store.download_weights", Mock(side_effect=InputError("offline"))
    )
    backbone_store = BackboneStore(pretrained={"resnet50": {}}, weights_digests={"resnet50": "digest"})
    student = design_with_fake_latency(dataset, backbone_store, 1, create_candidate(drop_stages=1))
    assert (student.backbone, student.weights, student.recipe.drop_stages) == ("resnet50", "digest", 1)
    with pytest.raises(InputError, match="offline"):
        design_with_fake_latency(dataset, replace(backbone_store, pretrained={}), 1, create_candidate())


def test_copies_of_training_images_are_counted_and_not_scored(
    run_command, command, run_path, stripes, write_stripes, tmp_path, monkeypatch
):
    monkeypatch.setattr("search.postprocessing.student.MAX_EPOCHS", 3)
    test = write_stripes(tmp_path / "test", 5, seed=3)
    for file in sorted((stripes / "blue").iterdir())[:7]:
        shutil.copy(file, test / "red" / f"copy-{file.name}")
    result = run_command("--test", test, "--distill")
    sentence = "The test score leaves out 7 test samples identical or nearly identical to training samples."
    assert result.stdout.count(sentence) == 2
    assert sentence in (run_path / "report.html").read_text()
    for directory in run_path, run_path / "distilled":
        command("ensemble.predict", directory, test, "--out", tmp_path / "p.csv")
        table = pd.read_csv(tmp_path / "p.csv").query("not sample.str.contains('copy')")
        expected = f1_score(table["sample"].str.split("/").str[0], table["prediction"], average="macro")
        record = read_json(directory / "ensemble.json")
        assert (record["test"]["samples"], record["test_copies"]) == (10, 7)
        assert record["test"]["score"] == pytest.approx(expected)
    assert len(pd.read_csv(run_path / "test.csv")) == 17

    result = run_command("--test", stripes, "--distill")
    assert result.returncode == 0
    assert result.stdout.count("There is no test score") == 2
    assert "There is no test score" in (run_path / "report.html").read_text()
    for directory in run_path, run_path / "distilled":
        record = read_json(directory / "ensemble.json")
        assert (record["test"], record["test_copies"]) == (None, 48)


def test_grey_test_data_is_rejected_before_the_run_changes(run_command, run_path, write_stripes, tmp_path):
    for file in write_stripes(tmp_path / "test", 2, seed=3).glob("*/*"):
        Image.open(file).convert("L").save(file)
    result = run_command("--test", tmp_path / "test")
    assert result.returncode == 2
    assert "The training images are in colour, but 4 samples are grey" in result.stderr
    assert not (run_path / "ensemble.json").exists()


@pytest.mark.usefixtures("disable_report")
def test_resuming_a_run_without_a_colour_mode_stores_it(run_command, run_path):
    record = read_json(run_path / "run.json")
    del record["color_mode"]
    (run_path / "run.json").write_text(json.dumps(record))
    assert run_command().returncode == 0
    assert read_json(run_path / "run.json")["color_mode"] == "color"


@pytest.mark.usefixtures("disable_report")
@pytest.mark.parametrize("is_edited", [False, True])
@pytest.mark.parametrize("change", ["run", "select", "interim"])
def test_predictions_of_a_replaced_ensemble_are_removed_unless_edited(
    run_command, command, run_path, dataset, write_stripes, tmp_path, change, is_edited
):
    run_command("--test", write_stripes(tmp_path / "test", 2, seed=3))
    file = run_path / "test.csv"
    if is_edited:
        pd.read_csv(file).assign(comment="checked").to_csv(file, index=False)
    content = file.read_bytes()
    assert run_command().returncode == 0
    assert file.read_bytes() == content

    if change == "run":
        run_command("--max-members", 1)
    elif change == "select":
        command("ensemble.select", run_path, "--max-members", 1)
    else:  # An extension that is interrupted after its first interim selection.
        settings = Settings(max_members=1)
        directory = RunDirectory(
            Store(run_path, run_path), RunData(dataset, assign_folds(dataset, 2, 0)), settings
        )
        selected = threading.Event()
        with InterimSelector(directory, settings.selection, lambda *_: selected.set()) as interim:
            interim.refresh()
            assert selected.wait(60)
    record = read_json(run_path / "ensemble.json")
    assert len(record["members"]) == 1
    if change == "select":  # It scores the test data again, and rewrites only its own file.
        assert record["test"]["samples"] == 4
        assert (file.read_bytes() == content) == is_edited
        return
    assert record["test"] is None
    assert (file.read_bytes() if file.exists() else None) == (content if is_edited else None)
