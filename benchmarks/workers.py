"""The parallel efficiency of a default search, with the real scheduler and simulated job times.

    python -m benchmarks.workers [--workers 2 8 64] [--samples 3000] [--seeds 3]

The data has 224 px images, and a test set of a third of its size. Each job takes the time of its operations
on one AVX2 core, times a random factor. The simulation charges the start of the command and of Ray, each
worker's building of a network, the driver's time for each job, and the final selection and report.

Efficiency is the time of the computations whose results are stored, divided by workers × wall time.
"""

import argparse
import tempfile
from collections import defaultdict, deque
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np

from search.config.settings import Settings
from search.jobs import ExtractJob, FitHeadsJob, Usage
from search.storage.backbone_store import BackboneStore
from search.strategies.budget import RAY_START_SECONDS, SHUTDOWN_SECONDS
from search.strategies.cost_model import CostModel
from search.strategies.probe import Probe
from tests.replay import SimulatedExecutor, create_ridge_problem, replay_search

START_SECONDS = 8  # Imports, and reading the data.
BUILD_SECONDS = 0.5
DRIVER_SECONDS = 0.03
NOISE = 0.15  # The standard deviation of the logarithm of a job's time.
# The time of a forward pass at 224 px, in seconds.
PASS_SECONDS = {
    "resnet18": 0.09,
    "mobilenetv2": 0.03,
    "convnext": 0.2,
    "dinov2_base": 0.9,
    "statistics": 0.005,
}


def probe_backbone(_, backbone, recipe, *__):
    return Probe(PASS_SECONDS.get(backbone, 0.24) * 0.75**recipe.drop_stages / 224**2, 1e-3, 6144)


class TimedExecutor(SimulatedExecutor):
    def __init__(self, train, worker_count, cost_model, seed):
        super().__init__(train, worker_count)
        self.now = START_SECONDS
        self.cost_model = cost_model
        self.rng = np.random.default_rng(seed)
        self.networks = defaultdict(lambda: deque(maxlen=2))
        self.driver_free_at = 0
        self.computation_seconds = {}
        self.finished_seconds = defaultdict(float)  # By candidate.

    def run_jobs(self, source):
        self.now += RAY_START_SECONDS
        super().run_jobs(source)

    def simulate_job(self, job, worker):
        seconds = self.cost_model.estimate_job_seconds(job) * self.rng.lognormal(0, NOISE)
        self.computation_seconds[job] = seconds
        network = job.candidate.backbone, job.candidate.recipe.input_size
        if isinstance(job, ExtractJob | FitHeadsJob) and network not in self.networks[worker]:
            self.networks[worker].append(network)
            seconds += BUILD_SECONDS
        self.driver_free_at = max(self.driver_free_at, self.now) + DRIVER_SECONDS
        self.start_delay = self.driver_free_at - self.now
        return replace(super().simulate_job(job, worker), usage=Usage(seconds))

    def finish_job(self, job, result):
        self.finished_seconds[job.candidate] += self.computation_seconds[job]


def measure_efficiency(worker_count, sample_count, seed):
    """Return the efficiency, the wall time and the number of complete candidates."""
    dataset, folds, train = create_ridge_problem(seed, lambda _: 1.5, sample_count, side=224)
    test, *_ = create_ridge_problem(seed, sample_count=sample_count // 3)
    cost_model = CostModel(BackboneStore(), dataset, 3, len(test.ids))
    executor = TimedExecutor(train, worker_count, cost_model, seed)
    with (
        tempfile.TemporaryDirectory() as directory,
        patch("search.strategies.cost_model.time_forward_pass", probe_backbone),
    ):
        replay = replay_search(
            Path(directory), dataset, folds, Settings(seed=seed), executor, test, probe_backbone
        )
        complete = replay.run_directory.list_complete_candidates()
        wall_seconds = replay.seconds + cost_model.estimate_final_seconds(complete) + SHUTDOWN_SECONDS
    pruned = [attempt.candidate for attempt in replay.attempts if attempt.state == "pruned"]
    useful_seconds = sum(executor.finished_seconds[candidate] for candidate in complete + pruned)
    return useful_seconds / (worker_count * wall_seconds), wall_seconds, len(complete)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 8, 64])
    parser.add_argument("--samples", type=int, default=3000)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    print("| workers | efficiency | lowest | wall time | complete candidates |\n|---:|---:|---:|---:|---:|")
    for count in arguments.workers:
        results = np.array(
            [measure_efficiency(count, arguments.samples, seed) for seed in range(arguments.seeds)]
        )
        efficiency, seconds, candidate_count = results.mean(axis=0)
        cells = f"{efficiency:.0%} | {results[:, 0].min():.0%} | {seconds:.0f} s | {candidate_count:.0f}"
        print(f"| {count} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
