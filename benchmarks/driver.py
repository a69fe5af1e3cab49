"""What the driver spends on a trial, early and late in a long run of trials that take no time.

python -m benchmarks.driver --trials 5000
"""

import argparse
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil

from search.api import run_search
from search.execution.ray.session import connect_ray
from search.storage.run_directory import RunDirectory
from tasks.runtime.cli import raise_gc_threshold

FOLDS, SAMPLES, PARTS = 4, 1437, 5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=5000)
    trials, measurements, write_trial = parser.parse_args().trials, [], RunDirectory.write_trial
    raise_gc_threshold()

    def write_and_measure(*arguments):
        write_trial(*arguments)
        measurements.append((time.monotonic(), time.process_time(), psutil.Process().memory_info().rss))

    images = np.random.default_rng(0).integers(256, size=(SAMPLES, 16, 16, 3), dtype=np.uint8)
    with tempfile.TemporaryDirectory() as directory, connect_ray(None, Path(directory, "ray.log")):
        from tests.trivial_worker import TrivialWorker

        with (
            patch("search.execution.ray.executor.Worker", TrivialWorker),
            patch.object(RunDirectory, "write_trial", write_and_measure),
            patch("search.pipeline.finalize_run"),
            patch.object(RunDirectory, "require_disk_space"),  # These trials store no weights.
        ):
            grid = {"backbones": ["resnet18"], "size": 16, "seeds": trials // FOLDS, "folds": FOLDS}
            run_search(images, Path(directory, "run"), labels=np.arange(SAMPLES) % 7, **grid)
            shutdown_seconds = time.monotonic() - measurements[-1][0]
    print("| trials | wall ms a trial | driver's CPU ms a trial | driver's memory, kB more a trial |")
    print("|---|---:|---:|---:|")
    for rows in np.array_split(np.arange(len(measurements)), PARTS):
        wall, cpu, memory = np.subtract(measurements[rows[-1]], measurements[rows[0]]) / (len(rows) - 1)
        span = f"{rows[0] + 1:,} to {rows[-1] + 1:,}"
        print(f"| {span} | {wall * 1e3:.0f} | {cpu * 1e3:.0f} | {memory / 1e3:.0f} |")
    print(f"Closing took {shutdown_seconds / len(measurements) * 1e3:.1f} ms a trial.")


if __name__ == "__main__":
    main()
