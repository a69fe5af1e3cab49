"""Measure the trials per hour of `search.run` and of the textbook script, as commands on the same grid.

python -m benchmarks.throughput --workload small
"""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from sklearn.metrics import f1_score

from benchmarks.commands import measure_command
from ensemble.pool.readers import read_pool
from tasks.backbones.pretrained import download_weights
from tasks.data.synthetic import SPECIES, render_shell, render_shells

FOLD_COUNT = 4


class Workload(NamedTuple):
    sample_count: int
    size: int
    batch_size: int
    backbones: list[str]
    colorizations: list[str]
    seed_count: int
    gpu_epochs: int
    cpu_epochs: int = 2
    as_stacks: bool = True


WORKLOADS = {
    "small": Workload(1437, 64, 30, ["resnet18", "mobilenetv2"], ["percentile"], 2, 20),
    "paper": Workload(1437, 224, 30, ["resnet50"], ["percentile", "means"], 2, 20),
    "large": Workload(27558, 128, 128, ["resnet18"], ["rgb"], 1, 4, as_stacks=False),
}
# Startup is a larger fraction of these runs, so they underestimate the ratio.
BRIEF_OVERRIDES = {
    "small": {"gpu_epochs": 10},
    "paper": {"seed_count": 1, "gpu_epochs": 6},
    "large": {"gpu_epochs": 2},
}


def format_settings(workload, has_gpu):
    """Return the TOML of the default recipe, without the features that the textbook script lacks."""
    return f"""
        backbones = {workload.backbones}
        colorizations = {workload.colorizations}
        seeds = {workload.seed_count}
        folds = {FOLD_COUNT}
        [recipe]
        size = {workload.size}
        batch = {workload.batch_size}
        epochs = {workload.gpu_epochs if has_gpu else workload.cpu_epochs}
        rate = 1e-3
        balance = 0
        wobble = 0
        pose_aware = false
        test_poses = false
    """


def render_dataset(directory, workload):
    if workload.as_stacks:
        return render_shells(directory, workload.sample_count, workload.size)
    with ProcessPoolExecutor() as pool:
        list(
            pool.map(
                partial(write_image, directory, workload.size), range(workload.sample_count), chunksize=64
            )
        )
    return directory


def write_image(directory, size, index):
    """Write three frames of a synthetic shell as the channels of one RGB image."""
    name, species = list(SPECIES.items())[index % len(SPECIES)]
    frames = render_shell(species, size, np.random.default_rng(index))
    (directory / name).mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.stack(frames[[0, 5, 10]], 2)).save(directory / name / f"{index}.png", compress_level=1)


def compute_mean_f1(run_directory):
    pool = read_pool(run_directory)
    fold_masks = [pool.folds == fold for fold in range(FOLD_COUNT)]
    predictions = pool.logits.argmax(2)
    return np.mean(
        [
            f1_score(pool.labels[mask], member_predictions[mask], average="macro")
            for member_predictions in predictions
            for mask in fold_masks
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="small")
    parser.add_argument("--brief", action="store_true", help="Fewer epochs.")
    parser.add_argument(
        "--shares",
        type=float,
        nargs="+",
        default=[0.125, 0.25, 0.5, 1],
        help="GPU fractions per trial of the baseline.",
    )
    arguments = parser.parse_args()
    has_gpu = torch.cuda.is_available()
    workload = WORKLOADS[arguments.workload]._replace(
        **BRIEF_OVERRIDES[arguments.workload] if arguments.brief else {}
    )
    trial_count = len(workload.backbones) * len(workload.colorizations) * workload.seed_count * FOLD_COUNT
    for backbone in workload.backbones:
        download_weights(backbone)

    def report_throughput(name, seconds, f1):
        rate = 3600 * trial_count / seconds
        print(f"{name:<40}{rate:8.0f} trials/hour {seconds:7.1f} s   F1 {float(f1):.3f}", flush=True)
        return seconds

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        data_directory = render_dataset(directory / "shells", workload)
        settings_path = directory / "grid.toml"
        settings_path.write_text(format_settings(workload, has_gpu))
        seconds = measure_command(
            "search.run", data_directory, "--config", settings_path, "--out", directory / "run"
        ).seconds
        search_seconds = report_throughput("ensemble-search", seconds, compute_mean_f1(directory / "run"))

        def measure_baseline(name, gpu_fraction, *flags):
            name += f", {gpu_fraction:g} GPU" if gpu_fraction else ""
            flags += "--gpus-per-trial", gpu_fraction
            measurement = measure_command(
                "benchmarks.textbook", data_directory, settings_path, tempfile.mkdtemp(dir=directory), *flags
            )
            return report_throughput(name, measurement.seconds, measurement.output.splitlines()[-1])

        gpu_fractions = arguments.shares if has_gpu else [0]
        baseline_seconds = min(
            measure_baseline("textbook, reused actors", gpu_fraction, "--reuse-actors")
            for gpu_fraction in gpu_fractions
        )
        if not has_gpu:
            print(
                f"ratio {baseline_seconds / search_seconds:.2f} to the textbook with reused actors",
                flush=True,
            )
            baseline_seconds = measure_baseline("textbook, a new actor per trial", 0)
        print(f"ratio {baseline_seconds / search_seconds:.2f}")


if __name__ == "__main__":
    main()
