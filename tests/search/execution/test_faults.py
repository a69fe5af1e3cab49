"""No fault loses or repeats a finished trial, duplicates a row, or lets a partial member be selected.

Ray counts a fake GPU, and the trials are trivial.
"""

import errno
import json
import os
import re
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest

from search.execution.ray.session import connect_ray


@pytest.fixture(scope="module")
def faked_gpu(tmp_path_factory):
    with connect_ray(None, tmp_path_factory.mktemp("ray") / "ray.log", num_gpus=1):
        yield


@pytest.fixture
def run_grid(faked_gpu, monkeypatch, command, stripes, tiny, tmp_path):
    """Runs a grid of two folds a seed, and calls `before(request)` in the worker ahead of each trial."""

    def run(*flags, before=lambda request: None, settings="", gpu_problem=None):
        from tests.trivial_worker import TrivialWorker

        class InstrumentedWorker(TrivialWorker):
            def run_job(self, job, *inputs):
                before(self.config["request"])
                job_result = super().run_job(job, *inputs)
                with (tmp_path / "trained").open("a") as log:
                    print(job.candidate.seed, job.fold, file=log)
                return job_result

        monkeypatch.setattr("search.execution.ray.executor.Worker", InstrumentedWorker)
        monkeypatch.setattr("search.execution.ray.cluster.find_gpu_problem", lambda: gpu_problem)
        (config := tmp_path / "settings.toml").write_text(settings + tiny.read_text())
        return command("search.run", stripes, "--out", tmp_path / "run", "--config", config, *flags, ray=True)

    return run


def assert_members_complete(tmp_path, seeds):
    rows = pd.read_parquet(tmp_path / "run/logits")
    assert not rows.duplicated(["member", "sample"]).any()
    counts = rows.groupby(["member", "seed"]).size()
    complete = dict(counts[counts == 48].index)
    assert sorted(complete.values()) == seeds
    selected = json.loads((tmp_path / "run/ensemble.json").read_text())["members"]
    assert {member["name"] for member in selected} <= complete.keys()


def assert_nothing_repeated(tmp_path):
    trained = (tmp_path / "trained").read_text().splitlines()
    assert len(trained) == len(set(trained))


def inject_once(marker, fault, request):
    if request.job.candidate.seed == 1 and request.job.fold == 0 and not marker.exists():
        marker.touch()
        fault()


def test_four_trials_share_a_gpu_and_their_actors_are_reused(run_grid, tmp_path):
    def wait_for_four_workers(request):
        (tmp_path / f"{os.getpid()}.worker").touch()
        deadline = time.monotonic() + 120
        while len(list(tmp_path.glob("*.worker"))) < 4:
            assert time.monotonic() < deadline, "four trials never ran at once"
            time.sleep(0.1)

    assert run_grid("--seeds", 6, "--gpus-per-trial", 0.25, before=wait_for_four_workers).returncode == 0
    assert len(list(tmp_path.glob("*.worker"))) == 4


def test_a_worker_that_is_killed_in_a_trial_is_replaced(run_grid, tmp_path):
    kill = partial(inject_once, tmp_path / "killed", lambda: os.kill(os.getpid(), 9))
    assert run_grid("--seeds", 3, before=kill).returncode == 0
    assert (tmp_path / "killed").exists()
    assert_members_complete(tmp_path, [0, 1, 2])
    assert_nothing_repeated(tmp_path)


def test_a_trial_that_hangs_is_ended_and_tried_again(run_grid, tmp_path):
    hang = partial(inject_once, tmp_path / "hung", lambda: time.sleep(3600))
    assert run_grid("--seeds", 2, before=hang, settings='patience = "2s"').returncode == 0
    assert "no batch finished in 2 s" in (tmp_path / "run/ray.log").read_text()
    assert_members_complete(tmp_path, [0, 1])
    assert_nothing_repeated(tmp_path)


def test_a_trial_that_always_raises_is_named_and_the_rest_finish(run_grid, tmp_path):
    def raise_error(request):
        if request.job.candidate.seed == 1 and request.job.fold == 0:
            raise ValueError("not this one")

    result = run_grid("--seeds", 3, before=raise_error)
    assert result.returncode == 1
    assert "-s1 is missing: ValueError: not this one" in result.stderr
    assert_members_complete(tmp_path, [0, 2])
    assert_nothing_repeated(tmp_path)


def test_a_trial_that_runs_out_of_memory_gets_a_larger_allocation(run_grid, tmp_path):
    def require_whole_gpu(request):
        if request.allocation.gpus < 1:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")

    result = run_grid(before=require_whole_gpu)
    assert result.returncode == 0
    assert "ran out of memory, and is retried with 1 GPU" in result.stderr
    assert_members_complete(tmp_path, [0])


def test_a_full_disk_stops_the_run_plainly_and_it_resumes(run_grid, tmp_path, monkeypatch):
    def fsync(_):
        if len(list(tmp_path.glob("run/logits/*.parquet"))) >= 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as full:
        full.setattr("os.fsync", fsync)
        result = run_grid("--seeds", 4)
    assert result.returncode == 2
    assert "No space left on device. After that is fixed, the same command resumes" in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.glob("run/*/.*"))
    timestamps = {file: file.stat().st_mtime_ns for file in tmp_path.glob("run/logits/*")}
    assert len(timestamps) == 3
    assert run_grid("--seeds", 4).returncode == 0
    assert timestamps == {file: file.stat().st_mtime_ns for file in timestamps}
    assert_members_complete(tmp_path, [0, 1, 2, 3])


def test_trials_get_the_cpu_allocation_when_the_gpu_is_unusable(run_grid, tmp_path):
    def require_cpu_allocation(request):
        assert request.allocation.gpus == 0

    assert run_grid(before=require_cpu_allocation, gpu_problem="No kernels.").returncode == 0
    assert_members_complete(tmp_path, [0])


def test_shards_share_a_gpu_and_give_the_logits_of_the_driver(
    faked_gpu, command, stripes, tmp_path, monkeypatch
):
    from search.execution.ray.worker import Worker

    class CpuWorker(Worker):
        def create_runner(self, allocation):
            assert allocation.gpus == 0.5
            super().create_runner(replace(allocation, gpus=0))

    monkeypatch.setattr("search.execution.ray.executor.Worker", CpuWorker)
    monkeypatch.setattr("search.execution.ray.cluster.find_gpu_problem", lambda: None)
    monkeypatch.setattr("search.strategies.cost_model.CostModel.choose_shard_size", lambda *_: 12)
    recipe = 'size = 16, drop_stages = 2, turns = 1, frozen = true, heads = ["ridge"]'
    (tmp_path / "frozen.toml").write_text(f'backbones = ["resnet18"]\nrecipe = {{ {recipe} }}')
    arguments = "search.run", stripes, "--config", tmp_path / "frozen.toml", "--out"
    assert command(*arguments, tmp_path / "ray", "--gpus-per-trial", 0.5, ray=True).returncode == 0
    assert command(*arguments, tmp_path / "driver").returncode == 0
    assert re.findall(r"(?m)^(\w+) \S+ on \d", (tmp_path / "ray/ray.log").read_text()) == ["extract"] * 4 + [
        "heads"
    ]
    on_ray, in_driver = (
        np.stack(pd.read_parquet(tmp_path / name / "logits")["logits"]) for name in ("ray", "driver")
    )
    assert np.array_equal(on_ray, in_driver)
