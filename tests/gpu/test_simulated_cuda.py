import subprocess
import sys
from pathlib import Path


def test_the_scenarios_pass_on_a_simulated_gpu(tmp_path):
    scenarios = Path(__file__).with_name("scenarios.py")
    command = [sys.executable, "-m", "pytest", scenarios, "--basetemp", tmp_path, "-p", "no:cacheprovider"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
