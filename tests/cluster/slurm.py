"""`make test-slurm`: the two sbatch files under a real SLURM of two nodes, with no GPUs and no cgroups."""

import os
import shutil
from pathlib import Path

import pandas as pd
import pytest

from tests.cluster.machines import CHECKOUT, create_network, wait_until
from tests.search.conftest import TINY

ADDRESSES = {"login": "192.0.2.1", "left": "192.0.2.11", "right": "192.0.2.12"}
SLURM_CONFIG = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
StateSaveLocation=/tmp/state
SlurmdSpoolDir=/tmp/spool
SlurmctldLogFile=/tmp/slurm.log
SlurmdLogFile=/tmp/slurm.log
AuthInfo=socket=/run/munge.socket
NodeName=left,right CPUs=4 RealMemory=16000
PartitionName=all Nodes=ALL Default=YES
"""
MUNGE_COMMAND = "munged --force --key-file=/tmp/key --socket=/run/munge.socket" + "".join(
    f" --{file}-file=/tmp/munge.{file}" for file in ("pid", "log", "seed")
)
LONG_TEMP_DIRECTORY = "/tmp/a-temporary-directory-whose-name-is-too-long-for-the-path-of-a-socket"


class SlurmCluster:
    def __init__(self, shared_directory, machines):
        self.shared_directory = shared_directory
        self.login, *self.nodes = machines

    def run(self, script, machine=None):
        variables = f"SLURM_CONF={self.shared_directory}/slurm.conf PYTHONPATH={CHECKOUT}"
        variables += " RAY_worker_niceness=0"  # The machines share their cores with other processes.
        return (
            (machine or self.login).run(f"cd {self.shared_directory}; export {variables}; {script}").strip()
        )

    def submit_job(self, script, run_name, flags):
        # No sbatch flag cancels a GPU request, so remove the directive.
        text = (CHECKOUT / f"docs/slurm-{script}.sbatch").read_text()
        (self.shared_directory / "job").write_text(text.replace("#SBATCH --gpus-per-node=1\n", ""))
        sbatch = f"TMPDIR={LONG_TEMP_DIRECTORY} sbatch --parsable --cpus-per-task=1 --mem=4G"
        sbatch += f" --output={run_name}.log"
        return self.run(f"{sbatch} job stripes --config tiny.toml --out {run_name} {flags}")

    def has_ended(self, job):
        return not self.run(f"squeue --noheader --jobs={job}")

    def wait_for_state(self, job, run_name, expected_state):
        wait_until(lambda: self.has_ended(job))
        log = (self.shared_directory / f"{run_name}.log").read_text()
        assert "Traceback" not in log
        assert f"JobState={expected_state}" in self.run(f"scontrol show job {job}"), log

    def read_trial_mtimes(self, run_name):
        return {
            file.name: file.stat().st_mtime_ns
            for file in self.shared_directory.glob(f"{run_name}/logits/*.parquet")
        }

    def assert_cleaned_up(self):
        for node in self.nodes:
            wait_until(lambda node=node: not node.is_running_ray(), 30)
            assert [
                *node.disk.glob("ray*"),
                *node.disk.glob(f"{Path(LONG_TEMP_DIRECTORY).name}/*/session*"),
            ] == []


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, write_stripes):
    assert shutil.which("sbatch"), "Install slurmctld, slurmd and slurm-client."
    shared_directory = tmp_path_factory.mktemp("shared")
    key = os.urandom(128)
    write_stripes(shared_directory / "stripes")
    (shared_directory / "tiny.toml").write_text(TINY)
    (shared_directory / "slurm.conf").write_text(SLURM_CONFIG)
    with create_network(tmp_path_factory.mktemp("slurm"), ADDRESSES, shared_directory) as machines:
        cluster = SlurmCluster(shared_directory, machines)
        for machine in machines:
            (machine.disk / "key").write_bytes(key)
            machine.cache_weights("resnet18")
            daemon = "slurmctld" if machine is cluster.login else "slurmd"
            cluster.run(
                f"mkdir /tmp/state /tmp/spool {LONG_TEMP_DIRECTORY}; {MUNGE_COMMAND}; {daemon}", machine
            )
        wait_until(lambda: cluster.run("sinfo --noheader --format=%T,%D") == "idle,2", 60)
        yield cluster


def get_ray_resources(node):
    """Return the CPU count and the memory in GiB of each Ray instance on `node`."""
    flag = "--static_resource_list="
    resource_lists = [
        argument.removeprefix(flag)
        for line in node.list_command_lines()
        for argument in line.split()
        if flag in argument
    ]
    instances = [
        dict(zip(fields[::2], fields[1::2], strict=True))
        for fields in (entry.split(",") for entry in resource_lists)
    ]
    return [
        (
            float(entry["CPU"]),
            round((float(entry["memory"]) + float(entry["object_store_memory"])) / 2**30, 2),
        )
        for entry in instances
    ]


def test_two_jobs_share_two_nodes_within_their_limits(cluster):
    """Both jobs would outlast the test, so they are observed while training and then signalled."""
    jobs = {
        run_name: cluster.submit_job("many-nodes", run_name, "--seeds 100 --epochs 10")
        for run_name in ("first", "second")
    }
    for node in cluster.nodes:
        wait_until(lambda node=node: node.list_command_lines().count("ray::Worker.train") == 2)
        assert get_ray_resources(node) == [(1, 4), (1, 4)]

    wait_until(lambda: cluster.read_trial_mtimes("first"))
    cluster.run(f"scancel --batch --signal=TERM {jobs['first']}")
    cluster.wait_for_state(jobs["first"], "first", "FAILED")
    before = len(cluster.read_trial_mtimes("second"))
    for node in cluster.nodes:
        wait_until(node.is_training)
    wait_until(lambda: len(cluster.read_trial_mtimes("second")) > before)

    cluster.run(f"scancel --batch --signal=TERM {jobs['second']}")
    cluster.wait_for_state(jobs["second"], "second", "FAILED")
    cluster.assert_cleaned_up()


@pytest.mark.parametrize("script", ["one-node", "many-nodes"])
def test_the_time_limit_signal_stops_a_run_and_the_same_command_resumes_it(cluster, script):
    flags = "--seeds 8 --epochs 10"
    job = cluster.submit_job(script, script, flags)
    wait_until(lambda: cluster.read_trial_mtimes(script) or cluster.has_ended(job))
    cluster.run(f"scancel --batch --signal=TERM {job}")
    cluster.wait_for_state(job, script, "FAILED")
    cluster.assert_cleaned_up()
    before = cluster.read_trial_mtimes(script)
    assert 0 < len(before) < 16

    cluster.wait_for_state(cluster.submit_job(script, script, flags), script, "COMPLETED")
    assert cluster.read_trial_mtimes(script).items() > before.items()
    assert len(pd.read_parquet(cluster.shared_directory / script / "logits")) == 8 * 48
    cluster.assert_cleaned_up()
