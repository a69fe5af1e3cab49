"""Ray counts a GPU that PyTorch cannot use."""

import os
import subprocess
import sys

import pytest


@pytest.fixture
def run_grid(stripes, tiny, tmp_path, single_core):
    def run(*flags):
        environment = os.environ | {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}', "CUDA_VISIBLE_DEVICES": "99"}
        command = [sys.executable, "-m", "search.run", stripes, "--config", tiny, "--out", tmp_path / "run"]
        return subprocess.run([*command, *flags], env=environment, capture_output=True, text=True)

    return run


def test_an_explicit_gpu_fraction_stops_with_the_cause(run_grid, tmp_path):
    result = run_grid("--gpus-per-trial", "0.5")
    assert result.returncode == 2
    assert "--gpus-per-trial 0.5 needs a usable GPU" in result.stderr
    assert "CUDA" in result.stderr
    assert not list(tmp_path.glob("run/logits/*"))


def test_by_default_the_trials_use_the_cpu_and_the_summary_says_why(run_grid):
    result = run_grid()
    assert result.returncode == 0, result.stderr
    assert "The trials use the CPU, because the GPU is unusable" in result.stdout
    assert "CUDA" in result.stdout
