"""`make test-cluster`: docs/lab-cluster.yaml, unchanged, from `ray up` to `ray down`."""

import json
import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.cluster.lab import create_lab
from tests.cluster.machines import wait_until
from tests.search.conftest import TINY

SEARCH_COMMAND = "python -m search.run stripes --config tiny.toml --seeds 6 --epochs 10"


@pytest.fixture(scope="module")
def lab(tmp_path_factory, write_stripes):
    with create_lab(tmp_path_factory.mktemp("lab")) as lab:
        write_stripes(lab.laptop.home / "stripes")
        (lab.laptop.home / "tiny.toml").write_text(TINY)
        lab.head.cache_weights("resnet18")
        yield lab


@pytest.fixture(scope="module")
def training_machines(lab):
    """Run the search, download its results, and return the machines that were observed training."""
    for name in "stripes/", "tiny.toml":
        lab.run_ray("rsync-up", f"~/{name} {name}")
    observed_machines = set()
    with ThreadPoolExecutor(1) as executor:
        search = executor.submit(lab.run_ray, "exec", f"'{SEARCH_COMMAND} --out multi-node --address auto'")

        def poll_search():
            observed_machines.update(node for node in (lab.head, *lab.workers) if node.is_training())
            return search.done()

        wait_until(poll_search, 600)
        search.result()
    lab.run_ray("rsync-down", "multi-node/ ~/multi-node/")
    return observed_machines


def test_every_worker_trains_and_the_head_does_not(lab, training_machines):
    assert training_machines == set(lab.workers)
    assert (
        "Traceback" not in (lab.laptop.home / "multi-node/ray.log").read_text()
    )  # No trial was rescheduled.


@pytest.mark.usefixtures("training_machines")
def test_no_worker_holds_data_weights_or_results(lab):
    find_command = r"find /tmp/home /tmp/ray -name '*.png' -o -name '*.safetensors' -o -name '*.parquet'"
    assert {Path(file).suffix for file in lab.head.run(find_command).split()} == {
        ".png",
        ".safetensors",
        ".parquet",
    }
    assert [worker.run(find_command) for worker in lab.workers] == ["", ""]


@pytest.mark.usefixtures("training_machines")
def test_members_and_logits_equal_those_of_a_single_node(lab):
    lab.run_ray("exec", f"'taskset -c {min(os.sched_getaffinity(0))} {SEARCH_COMMAND} --out single-node'")
    lab.run_ray("rsync-down", "single-node/ ~/single-node/")
    runs = [lab.laptop.home / name for name in ("single-node", "multi-node")]
    single_node, multi_node = (
        pd.read_parquet(run / "logits").set_index(["member", "sample"]).sort_index() for run in runs
    )
    assert len(multi_node) == 6 * 48
    assert multi_node.index.equals(single_node.index)
    np.testing.assert_array_equal(np.stack(multi_node["logits"]), np.stack(single_node["logits"]))
    single_node, multi_node = (json.loads((run / "ensemble.json").read_text())["members"] for run in runs)
    assert multi_node == single_node


@pytest.mark.usefixtures("training_machines")
def test_the_downloaded_run_predicts(lab):
    lab.laptop.run("python -m ensemble.predict multi-node stripes --out predictions.csv")
    assert len(pd.read_csv(lab.laptop.home / "predictions.csv")) == 48


def test_workers_install_the_versions_of_the_head(lab):
    for worker in lab.workers:
        uv_log = (worker.home / "uv.log").read_text()
        assert f"--python {platform.python_version()}\n" in uv_log
        assert "--editable .[microscopy] --requirements pins/requirements.txt" in uv_log
        assert (worker.home / "ensemble-search/pins/requirements.txt").read_text() == "chosen-on-head==1\n"


def test_a_wrong_token_is_rejected(lab):
    output = lab.run_ray("exec", "'RAY_AUTH_TOKEN=another ray status'", check=False)
    assert "CPU" not in output
    assert "authentication" in output.lower()


def test_ray_down_stops_every_node_and_ray_up_restarts_them(lab):
    nodes = [lab.head, *lab.workers]
    assert all(node.is_running_ray() for node in nodes)
    lab.run_ray("down", "--yes")
    wait_until(
        lambda: not any(node.is_running_ray() for node in nodes)
    )  # Workers exit after losing the head.
    lab.start_cluster()
