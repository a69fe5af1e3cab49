"""Memory and accuracy of the kernel heads on large data.

    python -m benchmarks.heads memory [--samples 100000]
    python -m benchmarks.heads accuracy CELLS [--sizes 5000 9000 27000]

`memory` fits five folds and the refit on synthetic features as wide as those of DINOv2-S, and prints the peak
memory of the whole process. `accuracy` reads the malaria cells from CELLS/CLASS/*.png. The cells of some
patients are the test set, and a size is capped at the number of the others.
"""

import argparse
import re
import resource
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from tasks.backbones.pretrained import download_weights
from tasks.heads import estimate_fit_seconds, fit_heads
from tasks.models.network import Network
from tasks.models.pooling import FeatureBlock
from tasks.recipe import Candidate, Recipe
from tasks.runtime.heartbeat import Heartbeat
from tasks.training.fitting import compute_class_weights, compute_trial_logits, fit_frozen_trials
from tasks.training.trial import Split

HEADS = "kernel_rbf", "kernel_linear", "kernel_final", "kernel_outlier"
RECIPE = Recipe(size=32, frozen=True, refit=True, pooling="depths", heads=HEADS, balance=1, turns=1)
CANDIDATE = Candidate(colorization="rgb", backbone="resnet18", recipe=RECIPE, seed=0)
TEST_PATIENT_COUNT = 15


def measure_memory(sample_count, fold_count):
    roles = ["depth"] * 11 + ["outlier"] * 4 + ["final"]
    network = SimpleNamespace(recipe=RECIPE, feature_blocks=[FeatureBlock(role, 384) for role in roles])
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(sample_count, 1, 1, 384 * len(roles), generator=generator)
    rows = np.arange(sample_count)
    features[::2] += 0.04
    split = Split(rows % 2, rows // 2 % fold_count, 2, rows)
    started_at = time.process_time()
    trials = fit_frozen_trials(CANDIDATE, range(fold_count), split, network, features, 1, Heartbeat())
    seconds = time.process_time() - started_at
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    accuracy = np.mean(trials[0].logits["kernel_rbf"].argmax(1) == split.labels[split.folds == 0])
    estimate = estimate_fit_seconds(HEADS, sample_count, features.shape[-1], fold_count)
    print(f"features {features.nbytes / 1e9:.2f} GB, peak {peak_bytes / 1e9:.2f} GB")
    print(f"ratio {peak_bytes / features.nbytes:.2f}, accuracy of kernel_rbf {accuracy:.3f}")
    print(f"{seconds:.0f} CPU seconds, estimated {estimate:.0f}")


def extract_features(network, paths):
    images = np.stack([Image.open(path).convert("RGB").resize((32, 32), Image.BILINEAR) for path in paths])
    return network.extract_features(torch.from_numpy(images).permute(0, 3, 1, 2), torch.arange(len(paths)))


def measure_accuracy(directory, sizes):
    rng = np.random.default_rng(0)
    paths = rng.permutation(sorted(directory.glob("*/*.png")))
    labels = torch.from_numpy(np.unique([path.parent.name for path in paths], return_inverse=True)[1])
    patients = np.array([re.match(r"C\d+", path.name)[0] for path in paths])
    network = Network(CANDIDATE, 3, 2, download_weights("resnet18"))
    features = extract_features(network, paths)
    is_test = np.isin(patients, rng.permutation(np.unique(patients))[:TEST_PATIENT_COUNT])
    print(f"{is_test.sum()} test cells of {TEST_PATIENT_COUNT} patients\n")
    print(
        f"| training cells | {' | '.join(HEADS)} | sum | change of the sum |\n|{'---:|' * (len(HEADS) + 3)}"
    )
    previous = None
    for size in sizes:
        rows = np.flatnonzero(~is_test)[:size]
        class_weights = compute_class_weights(labels[rows], 2, RECIPE.balance)
        parameters = fit_heads(network, features[rows], labels[rows], class_weights, seed=0)
        logits = list(compute_trial_logits(network, parameters, features[is_test]).values())
        is_correct = np.argmax([*logits, sum(logits)], 2) == labels[is_test].numpy()
        change = ""
        if previous is not None:
            differences = is_correct[-1].astype(float) - previous
            change = f"{differences.mean():+.4f} ± {differences.std() / np.sqrt(len(differences)):.4f}"
        previous = is_correct[-1]
        cells = " | ".join(f"{value:.3f}" for value in is_correct.mean(1))
        print(f"| {len(rows)} | {cells} | {change} |", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    memory = commands.add_parser("memory")
    memory.add_argument("--samples", type=int, default=100_000)
    memory.add_argument("--folds", type=int, default=5)
    accuracy = commands.add_parser("accuracy")
    accuracy.add_argument("cells", type=Path)
    accuracy.add_argument(
        "--sizes", type=int, nargs="+", default=[3072, 3073, 5000, 6001, 9000, 15_000, 27_000]
    )
    arguments = parser.parse_args()
    if arguments.command == "memory":
        measure_memory(arguments.samples, arguments.folds)
    else:
        measure_accuracy(arguments.cells, arguments.sizes)


if __name__ == "__main__":
    main()
