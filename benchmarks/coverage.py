"""How well the estimate predicts the test score, over repeated splits of real data.

    python -m benchmarks.coverage CACHE_DIRECTORY DATA...

Each DATA directory holds train/ and test/. They are joined and split again, two to one, keeping groups whole.
The pool is that of a short search: frozen DINOv2 and ResNet-18. Features stay in CACHE_DIRECTORY, as do
finished measurements.
"""

import json
import sys
from pathlib import Path

import numpy as np

from benchmarks.frozen_pools import extract_candidate, fit_pool, load_samples, predict_logits
from ensemble.config import Selection
from ensemble.scoring.bootstrap import score_with_interval
from ensemble.scoring.fusion import fuse_logits
from ensemble.selection.build import build_ensemble
from tasks.data.folds import assign_folds, find_units

CANDIDATES = ("dinov2", 112), ("resnet18", 128)
SAMPLE_COUNTS = 100, 300, None  # None is the whole training split.
SPLIT_COUNT = 6


def measure_split(dataset, extractions, split, sample_count):
    """Return the estimate and the test score, each with its interval."""
    is_test = assign_folds(dataset, 3, seed=split // 3) == split % 3
    rows = np.sort(np.random.default_rng(split).permutation(np.flatnonzero(~is_test))[:sample_count])
    pool = fit_pool(dataset, extractions, rows)
    ensemble = build_ensemble(pool, Selection())
    # As in a run, the test data has no class that the training data lacks.
    labels = np.array([dataset.classes.index(label) for label in dataset.labels])
    test_rows = np.flatnonzero(is_test & np.isin(labels, pool.labels))
    logits = predict_logits(pool, extractions, rows, test_rows)
    probabilities = fuse_logits(
        ensemble.members, [logits[pool.members.index(member.name)] for member in ensemble.members]
    )
    scored = np.isin(np.arange(len(pool.classes)), pool.labels)
    test = score_with_interval(
        "f1_macro", probabilities, labels[test_rows], find_units(dataset)[test_rows], scored
    )
    return [list(estimate.model_dump().values()) for estimate in (ensemble.estimate, test)]


def measure_data(cache_directory, data):
    """Return measurements: (sample counts, splits, estimate or test, score or low or high)."""
    path = cache_directory / data.name / "coverage.json"
    if not path.exists():
        dataset = load_samples([data / "train", data / "test"])
        extractions = [extract_candidate(dataset, *candidate, path.parent) for candidate in CANDIDATES]
        results = [
            [measure_split(dataset, extractions, split, count) for split in range(SPLIT_COUNT)]
            for count in SAMPLE_COUNTS
        ]
        path.write_text(json.dumps(results))
    return np.array(json.loads(path.read_text()))


def format_row(name, measurements):
    cells = []
    for estimates, tests in measurements.transpose(0, 2, 3, 1):
        score, low, high = estimates
        test_score, test_low, test_high = tests
        # Both scores have an error, so the margins of their intervals add in quadrature.
        difference = score - test_score
        margin = np.where(
            difference > 0,
            np.hypot(score - low, test_high - test_score),
            np.hypot(high - score, test_score - test_low),
        )
        cells.append(f"{100 * difference.mean():+.1f} | {np.mean(np.abs(difference) <= margin):.0%}")
    return f"| {name} | {' | '.join(cells)} |"


def main():
    cache_directory, *directories = map(Path, sys.argv[1:])
    titles = (f"bias, {count or 'all'} samples | consistent" for count in SAMPLE_COUNTS)
    print(f"| data | {' | '.join(titles)} |\n|---|{'---:|' * 2 * len(SAMPLE_COUNTS)}")
    measurements = []
    for data in directories:
        measurements.append(measure_data(cache_directory, data))
        print(format_row(data.name, measurements[-1]), flush=True)
    print(format_row("all", np.concatenate(measurements, axis=1)))


if __name__ == "__main__":
    main()
