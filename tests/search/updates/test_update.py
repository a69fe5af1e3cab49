import json
import shutil

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from PIL import Image

import ensemble
from search.storage.backend import Store
from tasks.inference.fold_models import FoldModels
from tasks.io import atomic
from tasks.models.network import Network

SETTINGS = """
backbones = ["resnet18"]
folds = 2
method = "average_all"
[recipe]
size = 16
drop_stages = 2
turns = 1
[recipes.tuned]
epochs = 3
batch = 8
[recipes.frozen]
frozen = true
refit = true
heads = ["kernel_rbf"]
"""


class Project:
    def __init__(self, directory, command, write_stripes):
        self.data = directory / "data"
        self.run = directory / "run"
        self.directory = directory
        self._command = command
        self._write_stripes = write_stripes

    def search(self, *options, out=None):
        config = self.directory / "settings.toml"
        return self._command("search.run", self.data, "--out", out or self.run, "--config", config, *options)

    def add_images(self, count_per_class, seed):
        source = self._write_stripes(self.directory / f"new{seed}", count_per_class, seed=seed)
        for path in source.glob("*/*"):
            path.rename(self.data / path.parent.name / f"new{seed}-{path.name}")

    def relabel(self, sample, label):
        (self.data / label).mkdir(exist_ok=True)
        (self.data / sample).rename(self.data / label / f"was-{sample.replace('/', '-')}")

    def read_samples(self):
        samples, fingerprints = (
            pd.read_parquet(self.run / f"{name}.parquet") for name in ("samples", "fingerprint")
        )
        return samples.merge(fingerprints).set_index("pixels")

    def read_tuned_logits(self):
        rows = pd.concat(map(pd.read_parquet, (self.run / "logits").iterdir()))
        rows = rows[rows["head"] == "linear"].merge(self.read_samples().reset_index()[["sample", "pixels"]])
        return dict(zip(rows["pixels"], rows["logits"].map(list), strict=True))


@pytest.fixture(scope="module")
def template(command, write_stripes, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("template"), command, write_stripes)
    write_stripes(project.data)
    (project.directory / "settings.toml").write_text(SETTINGS)
    assert project.search().returncode == 0
    return project.directory


@pytest.fixture
def project(template, command, write_stripes, tmp_path):
    return Project(shutil.copytree(template, tmp_path / "project"), command, write_stripes)


def test_old_samples_keep_their_folds_and_only_new_ones_pass_the_networks(project, monkeypatch):
    before = project.read_samples()
    logits_before = project.read_tuned_logits()
    project.relabel("red/p0_0.png", "blue")
    (project.data / "blue/p1_1.png").unlink()
    project.add_images(3, seed=1)
    batch_sizes = []
    forward = Network.forward
    monkeypatch.setattr(
        Network,
        "forward",
        lambda self, channels, *rest: batch_sizes.append(len(channels)) or forward(self, channels, *rest),
    )

    result = project.search()
    assert result.returncode == 0
    assert "1 relabelled, 6 added, 1 removed" in result.stdout
    assert "Relabelling from the model" in (project.run / "report.html").read_text()
    assert sum(batch_sizes) == 2 * 6
    after = project.read_samples()
    shared = before.index.intersection(after.index)
    assert (len(shared), len(after)) == (47, 53)
    assert after["fold"][shared].equals(before["fold"][shared])
    assert after["label"].value_counts().to_dict() == {"blue": 27, "red": 26}
    logits_after = project.read_tuned_logits()
    assert all(logits_after[digest] == logits_before[digest] for digest in shared)
    assert project.search().stdout == result.stdout
    shards = map(safetensors.numpy.load_file, project.run.glob("features/*.safetensors"))
    assert {key.tobytes().decode() for shard in shards for key in shard["pixels"]} == set(after.index)
    assert sum(len(pd.read_parquet(path)) for path in project.run.glob("features/*.parquet")) == 53
    assert list(pd.read_parquet(project.run / "removed.parquet")["sample"]) == ["blue/p1_1.png"]


def test_cached_test_features_give_the_predictions_of_the_updated_ensemble(
    project, write_stripes, monkeypatch
):
    test = write_stripes(project.directory / "test", 6, seed=7)
    assert project.search("--test", test).returncode == 0
    project.relabel("red/p0_0.png", "blue")
    with monkeypatch.context() as patch:
        patch.delattr(FoldModels, "compute_features")
        assert project.search("--test", test).returncode == 0
    classifier = ensemble.load(project.run)
    assert len(classifier.models) == 2
    stored = pd.read_csv(project.run / "test.csv")[["p_blue", "p_red"]]
    np.testing.assert_allclose(stored, classifier.predict_proba(test), atol=1e-5)


def test_refitted_heads_equal_those_of_a_new_run(project):
    project.relabel("red/p0_0.png", "blue")
    project.add_images(3, seed=1)
    assert project.search().returncode == project.search(out=project.directory / "fresh").returncode == 0
    tables = (
        pd.concat(map(pd.read_parquet, (run / "logits").iterdir()))
        .query("head == 'kernel_rbf'")
        .sort_values("sample")
        for run in (project.run, project.directory / "fresh")
    )
    np.testing.assert_allclose(*(np.stack(table["refit_logits"]) for table in tables), atol=2e-3)


def test_a_near_copy_and_a_restored_sample_join_the_fold_that_held_them_out(project):
    folds = project.read_samples().set_index("sample")["fold"]
    names = [name for name in folds.index if folds[name] == 0][:8]
    images = {name: Image.open(project.data / name).copy() for name in names}
    for name in names[:4]:
        (project.data / name).unlink()
    assert project.search().returncode == 0
    test = project.directory / "test"
    for index, (name, image) in enumerate(images.items()):
        (test / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(test / name)
        copy = image if index < 2 else image.transpose(Image.Transpose.ROTATE_90)
        copy.save(project.data / name.replace("/", "/copy-"))
    assert project.search("--test", test).returncode == 0
    updated = project.read_samples().set_index("sample")["fold"]
    assert [updated[name.replace("/", "/copy-")] for name in names] == [0] * 8
    assert json.loads((project.run / "ensemble.json").read_text())["test_copies"] == 8


def read_run_files(project):
    return {path: path.read_bytes() for path in project.run.rglob("[!.]*.*")}


@pytest.mark.parametrize(
    ("label", "options", "message"),
    [
        ("Blue", [], "The classes Blue are new or gone"),
        ("blue", ["--backbones", "resnet188"], "Unknown backbone"),
    ],
)
def test_a_mistyped_class_or_setting_changes_nothing(project, label, options, message):
    files = read_run_files(project)
    project.relabel("red/p0_0.png", label)
    result = project.search(*options)
    assert (result.returncode, message in result.stderr) == (2, True)
    assert read_run_files(project) == files


def test_a_refused_removal_exports_no_bundle(project):
    files = read_run_files(project)
    for path in sorted(project.data.glob("red/*"))[5:]:
        path.unlink()
    result = project.search("--allow-removal", "--backbones", "resnet188")
    assert (result.returncode, "Unknown backbone" in result.stderr) == (2, True)
    assert read_run_files(project) == files


@pytest.mark.parametrize(
    ("new_count", "options", "message"),
    [(25, [], "50 of these 98 samples are new"), (1, ["--groups", r"p\d"], "belong together")],
)
def test_mostly_other_data_and_leaking_groups_are_refused(project, new_count, options, message):
    files = read_run_files(project)
    project.add_images(new_count, seed=1)
    result = project.search(*options)
    assert (result.returncode, message in result.stderr) == (2, True)
    assert read_run_files(project) == files


def test_an_update_that_is_killed_at_any_write_predicts_and_resumes(project, monkeypatch):
    images = list(np.random.default_rng(5).integers(0, 200, (3, 16, 16, 3), np.uint8))
    previous = ensemble.load(project.run).predict_proba(images)
    project.relabel("red/p0_0.png", "blue")
    project.add_images(2, seed=1)
    snapshots = []

    def copy_before(function):
        def call(*arguments):
            if (project.run / ".update").exists():
                snapshots.append(
                    shutil.copytree(
                        project.run,
                        project.directory / f"killed{len(snapshots)}",
                        copy_function=shutil.copyfile,
                    )
                )
            return function(*arguments)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(atomic.os, "fsync", copy_before(atomic.os.fsync))
        patch.setattr(Store, "delete_file", copy_before(Store.delete_file))
        assert project.search().returncode == 0
    updated = ensemble.load(project.run).predict_proba(images)
    assert not np.allclose(updated, previous)
    is_updated = []
    for snapshot in snapshots[::2]:
        probabilities = ensemble.load(snapshot).predict_proba(images)
        is_updated.append(np.allclose(probabilities, updated))
        assert is_updated[-1] or np.allclose(probabilities, previous)
    assert is_updated == sorted(is_updated)
    assert set(is_updated) == {False, True}
    for snapshot in snapshots[3::9]:
        assert project.search(out=snapshot).returncode == 0
        assert not (snapshot / ".update").exists()
        np.testing.assert_allclose(ensemble.load(snapshot).predict_proba(images), updated, atol=1e-4)
        assert len(json.loads((snapshot / "run.json").read_text())["updates"]) == 1
