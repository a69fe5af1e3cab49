"""`make test-cluster`: docs/lab-cluster.yaml, unchanged, from `ray up` to `ray down`."""

import json
import os
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.cluster.machines import CHECKOUT, create_network, wait_until
from tests.search.conftest import TINY

ADDRESSES = {"laptop": "192.0.2.1", "head": "192.0.2.10", "left": "192.0.2.11", "right": "192.0.2.12"}
SEARCH_COMMAND = "python -m search.run stripes --config tiny.toml --seeds 6 --epochs 10"

SSHD_CONFIG = f"""
HostKey /tmp/host-key
AuthorizedKeysFile /tmp/authorized
StrictModes no
SetEnv TEST_PYTHON={sys.executable}
"""
# One core per node, so that trials use one thread on any machine and their results are bitwise equal.
SINGLE_CPU_EXPORT = """export RAY_OVERRIDE_RESOURCES='{"CPU": 1}'\n"""


@pytest.fixture(scope="module")
def machines(tmp_path_factory, write_stripes):
    with create_network(tmp_path_factory.mktemp("lab"), ADDRESSES) as (laptop, head, *workers):
        laptop.run("mkdir .ssh; ssh-keygen -q -t ed25519 -N '' -f .ssh/ensemble-search")
        for node in head, *workers:
            (laptop.home / ".ssh/ensemble-search.pub").copy(node.disk / "authorized")
            (node.disk / "sshd.conf").write_text(SSHD_CONFIG)
            bashrc = f"PATH={Path(__file__).parent}:/usr/bin:/bin\n"  # Contains the uv stub.
            bashrc += "export RAY_worker_niceness=0\n"  # The machines share their cores with other processes.
            (node.home / ".bashrc").write_text(bashrc + ("" if node is head else SINGLE_CPU_EXPORT))
            node.run("ssh-keygen -q -t ed25519 -N '' -f /tmp/host-key")
            node.run("mkdir /run/sshd; /usr/sbin/sshd -f /tmp/sshd.conf")
        write_stripes(laptop.home / "stripes")
        (laptop.home / "tiny.toml").write_text(TINY)
        head.cache_weights("resnet18")
        yield laptop, head, *workers


@pytest.fixture(scope="module")
def run_ray(machines):
    def run(subcommand, arguments, **options):
        return machines[0].run(
            f"cd {CHECKOUT}; ray {subcommand} docs/lab-cluster.yaml {arguments}", **options
        )

    start_cluster(run)
    return run


def start_cluster(run_ray):
    run_ray("up", "--yes --disable-usage-stats")
    wait_until(lambda: "/2.0 CPU" in run_ray("exec", "'ray status'", check=False))


@pytest.fixture(scope="module")
def training_machines(machines, run_ray):
    """Run the search, download its results, and return the machines that were observed training."""
    for name in "stripes/", "tiny.toml":
        run_ray("rsync-up", f"~/{name} {name}")
    observed_machines = set()
    with ThreadPoolExecutor(1) as executor:
        search = executor.submit(run_ray, "exec", f"'{SEARCH_COMMAND} --out multi-node --address auto'")

        def poll_search():
            observed_machines.update(machine for machine in machines if machine.is_training())
            return search.done()

        wait_until(poll_search, 600)
        search.result()
    run_ray("rsync-down", "multi-node/ ~/multi-node/")
    return observed_machines


def test_every_worker_trains_and_the_head_does_not(machines, training_machines):
    laptop, _, *workers = machines
    assert training_machines == set(workers)
    assert "Traceback" not in (laptop.home / "multi-node/ray.log").read_text()  # No trial was rescheduled.


@pytest.mark.usefixtures("training_machines")
def test_no_worker_holds_data_weights_or_results(machines):
    _, head, *workers = machines
    find_command = r"find /tmp/home /tmp/ray -name '*.png' -o -name '*.safetensors' -o -name '*.parquet'"
    assert {Path(file).suffix for file in head.run(find_command).split()} == {
        ".png",
        ".safetensors",
        ".parquet",
    }
    assert [worker.run(find_command) for worker in workers] == ["", ""]


@pytest.mark.usefixtures("training_machines")
def test_members_and_logits_equal_those_of_a_single_node(machines, run_ray):
    run_ray("exec", f"'taskset -c {min(os.sched_getaffinity(0))} {SEARCH_COMMAND} --out single-node'")
    run_ray("rsync-down", "single-node/ ~/single-node/")
    runs = [machines[0].home / name for name in ("single-node", "multi-node")]
    single_node, multi_node = (
        pd.read_parquet(run / "logits").set_index(["member", "sample"]).sort_index() for run in runs
    )
    assert len(multi_node) == 6 * 48
    assert multi_node.index.equals(single_node.index)
    np.testing.assert_array_equal(np.stack(multi_node["logits"]), np.stack(single_node["logits"]))
    single_node, multi_node = (json.loads((run / "ensemble.json").read_text())["members"] for run in runs)
    assert multi_node == single_node


@pytest.mark.usefixtures("training_machines")
def test_the_downloaded_run_predicts(machines):
    machines[0].run("python -m ensemble.predict multi-node stripes --out predictions.csv")
    assert len(pd.read_csv(machines[0].home / "predictions.csv")) == 48


@pytest.mark.usefixtures("run_ray")
def test_workers_install_the_versions_of_the_head(machines):
    for worker in machines[2:]:
        uv_log = (worker.home / "uv.log").read_text()
        assert f"--python {platform.python_version()}\n" in uv_log
        assert "--requirements pins/requirements.txt" in uv_log
        assert (worker.home / "ensemble-search/pins/requirements.txt").read_text() == "chosen-on-head==1\n"


def test_a_wrong_token_is_rejected(run_ray):
    output = run_ray("exec", "'RAY_AUTH_TOKEN=another ray status'", check=False)
    assert "CPU" not in output
    assert "authentication" in output.lower()


def test_ray_down_stops_every_node_and_ray_up_restarts_them(machines, run_ray):
    nodes = machines[1:]
    assert all(node.is_running_ray() for node in nodes)
    run_ray("down", "--yes")
    wait_until(
        lambda: not any(node.is_running_ray() for node in nodes)
    )  # Workers exit after losing the head.
    start_cluster(run_ray)
