import io

import pytest
from loky.backend import context

from tasks.runtime.resources import _read_cpu_quota, get_core_count, get_memory_limit


@pytest.mark.parametrize(
    ("slurm_variables", "expected"),
    [
        ({}, (32, None)),
        ({"CPUS_PER_TASK": "4", "CPUS_ON_NODE": "8", "MEM_PER_CPU": "1024"}, (4, 4 * 2**30)),
        ({"CPUS_ON_NODE": "64", "MEM_PER_NODE": "2048"}, (32, 2 * 2**30)),
        ({"MEM_PER_NODE": "0"}, (32, None)),
    ],
)
def test_cores_and_memory_are_limited_to_the_slurm_allocation(monkeypatch, slurm_variables, expected):
    monkeypatch.setattr("os.process_cpu_count", lambda: 32)
    monkeypatch.setattr("tasks.runtime.resources._read_cpu_quota", lambda: 64)
    monkeypatch.setattr("os.environ", {f"SLURM_{name}": value for name, value in slurm_variables.items()})
    assert (get_core_count(), get_memory_limit()) == expected


def test_the_cpu_quota_of_a_container_limits_the_core_count(monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 64)
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr("os.path.exists", lambda path: path == "/sys/fs/cgroup/cpu.max")
    monkeypatch.setattr(context, "open", lambda _: io.StringIO("400000 100000\n"), raising=False)
    monkeypatch.setattr("tasks.runtime.resources._read_cpu_quota", _read_cpu_quota.__wrapped__)
    assert get_core_count() == 4
