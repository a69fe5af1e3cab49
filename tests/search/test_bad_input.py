"""Invalid input exits with status 2 and an error message, before Ray starts."""

import re
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from search.storage.backend import lock_run_directory


@pytest.fixture
def run_rejected(command, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "search.execution.executors.connect_ray", lambda *_, **__: pytest.fail("Ray was started")
    )

    def run_command(*arguments):
        result = command("search.run", "--out", tmp_path / "run", *arguments, ray=True)
        assert (result.returncode, result.stdout) == (2, "")
        return result.stderr

    return run_command


def test_a_missing_directory_is_rejected(run_rejected, tmp_path):
    assert "nowhere does not exist" in run_rejected(tmp_path / "nowhere")


def test_a_single_class_is_rejected(run_rejected, write_stripes, tmp_path):
    assert "only one class, 'blue'" in run_rejected(write_stripes(tmp_path / "data", classes=["blue"]))


@pytest.mark.parametrize("in_test_data", [False, True])
def test_a_truncated_image_is_rejected(run_rejected, stripes, tmp_path, in_test_data):
    file = shutil.copytree(stripes, tmp_path / "data") / "red/p1_1.png"
    file.write_bytes(file.read_bytes()[:300])
    assert "p1_1.png" in run_rejected(*[stripes, "--test"] * in_test_data, tmp_path / "data")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--backbones", "resnet19"], "Unknown backbone 'resnet19'"),
        (["--colorizations", "sepia"], "Unknown colorization 'sepia'"),
        (["--preset", "nanni"], "Choose from foraminifera, roenet"),
        (["--folds", "1"], "--folds: Input should be greater than or equal to 2"),
        (["--gpus-per-trial", "1.5"], "--gpus-per-trial: Input should be less than or equal to 1"),
        (["--budget", "10"], "--budget: '10' is not a duration"),
        (["--budget", "2s"], "too small for any member"),
        (["--budget", "0s"], "--budget: Input should be greater than 0"),
        (["--seeds", "3"], "--seeds applies only to a grid"),
        (["--groups", "patient"], "does not match"),
        (["--backbones", "resnet18", "--weights", "absent.pth"], "absent.pth does not exist"),
        (["--backbones", "resnet18", "--weights", "alexnet=a.pth"], "--weights names alexnet"),
        (["--address", "ray://head:10001"], "run the command on a node of the cluster"),
        (["--demo"], "--demo provides the data"),
    ],
)
def test_an_invalid_flag_is_rejected(run_rejected, stripes, flags, message):
    assert message in run_rejected(stripes, *flags)


def test_a_recipe_incompatible_with_the_backbone_is_rejected(run_rejected, stripes, tmp_path):
    (tmp_path / "s.toml").write_text('backbones = ["resnet18"]\nrecipe.drop_stages = 9')
    assert "it has only 5 stages" in run_rejected(stripes, "--config", tmp_path / "s.toml")


def test_a_grid_larger_than_the_free_disk_space_is_rejected(run_rejected, stripes, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=10**8))
    # 40 trials of 11.2 million parameters, at two bytes each.
    assert re.search(
        r"about 0\.(89|90) GB, and", run_rejected(stripes, "--backbones", "resnet18", "--seeds", 10)
    )


def test_a_run_directory_inside_the_data_is_rejected(run_rejected, stripes):
    assert "lies inside the data" in run_rejected(stripes, "--out", stripes / "run")


def test_a_locked_run_directory_is_rejected(run_rejected, stripes, tmp_path):
    with lock_run_directory(tmp_path / "run"):
        assert "Another search is using" in run_rejected(stripes)


def test_a_space_incompatible_with_a_backbone_is_rejected(run_rejected, stripes, tmp_path):
    (tmp_path / "s.toml").write_text('[space]\nbackbones = ["resnet18"]\ndrop_stages = [0, 5]')
    assert "it has only 5 stages" in run_rejected(stripes, "--config", tmp_path / "s.toml")


def test_a_test_table_that_resolves_to_training_images_is_rejected(run_rejected, stripes, tmp_path):
    rows = [f"{file.relative_to(stripes)},{file.parent.name}\n" for file in stripes.glob("*/*")]
    for name in "train.csv", "test.csv":
        (tmp_path / name).write_text("".join(["path,label\n", *rows]))
    assert "--test-images" in run_rejected(
        tmp_path / "train.csv", "--images", stripes, "--test", tmp_path / "test.csv"
    )


def test_a_gpu_fraction_without_a_gpu_is_rejected(command, stripes, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("search.execution.executors.connect_ray", lambda *_, **__: nullcontext())
    monkeypatch.setattr("ray.nodes", lambda: [{"Alive": True, "Resources": {"CPU": 2}}])
    result = command(
        "search.run", stripes, "--out", tmp_path, "--config", tiny, "--gpus-per-trial", 0.25, ray=True
    )
    assert result.returncode == 2
    assert "no node has one" in result.stderr
