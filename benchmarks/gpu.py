"""Run the GPU tests, short versions of the three workloads and the training loop, within ten minutes.

    python -m benchmarks.gpu

A command that exceeds its timeout is killed. Its output up to that point remains valid.
"""

import os
import shlex
import signal
import subprocess
import sys

import torch

TEST_PATHS = "tests/tasks/training tests/tasks/runtime tests/ensemble/inference/test_classifier.py"
TIMEOUTS_AND_COMMANDS = (
    (50, f"pytest -q {TEST_PATHS} -k 'match_eager or reused or gpu'"),
    (140, "benchmarks.throughput --workload small --brief --shares 0.125 0.25"),
    (150, "benchmarks.throughput --workload paper --brief --shares 0.25 0.5"),
    (170, "benchmarks.throughput --workload large --brief --shares 0.25 0.5"),
    (80, "benchmarks.engine"),
)


def main():
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU, but torch.cuda.is_available() is False.")
    print(torch.cuda.get_device_name(), f"with {os.process_cpu_count()} cores")
    has_failed = False
    for timeout_seconds, command in TIMEOUTS_AND_COMMANDS:
        print(f"\n{command}", flush=True)
        with subprocess.Popen([sys.executable, "-m", *shlex.split(command)], process_group=0) as process:
            try:
                has_failed |= process.wait(timeout_seconds) != 0
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                print(f"Timed out after {timeout_seconds} s.")
                has_failed = True
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
