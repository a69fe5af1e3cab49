import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest


@pytest.fixture
def run_scenario(stripes, tiny, tmp_path):
    def run(scenario, seeds):
        script = Path(__file__).with_name("cluster_scenarios.py")
        command = [sys.executable, script, scenario, tmp_path / "run", stripes, tiny]
        result = subprocess.run(command, capture_output=True, text=True, timeout=400, cwd=script.parents[4])
        assert result.returncode == 0, result.stderr
        rows = pd.read_parquet(tmp_path / "run/logits")
        assert rows.groupby(["member", "sample"]).size().tolist() == [1] * seeds * 48
        assert json.loads((tmp_path / "run/ensemble.json").read_text())["members"]
        return result

    return run


def test_a_run_waits_for_a_node_survives_its_removal_and_uses_one_that_joins_late(run_scenario, tmp_path):
    assert "Waiting for a worker with a CPU" in run_scenario("add_and_remove_nodes", seeds=4).stderr
    trials, nodes = zip(
        *(line.rsplit(maxsplit=1) for line in (tmp_path / "trained").read_text().splitlines()), strict=True
    )
    assert len(trials) == len(set(trials)) == 8
    assert len(set(nodes)) == 2


def test_a_driver_killed_at_twenty_moments_loses_and_repeats_no_finished_trial(run_scenario):
    after_kills = list(map(int, run_scenario("kill_drivers", seeds=150).stdout.splitlines()[:20]))
    assert len(set(after_kills)) > 10
    assert after_kills[-1] < 300
