"""The bias and coverage of the estimate, on real data and on pools with a known true score.

    python -m benchmarks.coverage real CACHE_DIRECTORY DATA...
    python -m benchmarks.coverage simulated [--max-pools N]

Each DATA directory holds train/ and test/. They are joined and split again, two to one, keeping groups whole.
The pool is that of a short search: frozen DINOv2 and ResNet-18. Features stay in CACHE_DIRECTORY, as do
finished measurements.
"""

import argparse
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.portfolio import extract_candidate, fit_pool, load_samples, predict_logits
from ensemble.config import Selection
from ensemble.pool.pool import Pool
from ensemble.scoring.bootstrap import score_with_interval
from ensemble.scoring.fusion import fuse_logits
from ensemble.scoring.metrics import compute_score
from ensemble.selection.build import build_ensemble
from tasks.data.folds import assign_folds, find_units
from tests.pools import Population, make_random_pool, train_ridge_pools

CANDIDATES = ("dinov2", 112), ("resnet18", 128)
SAMPLE_COUNTS = 100, 300, None  # None is the whole training split.
SPLIT_COUNT = 6
NULL_SEED_COUNT = 40
SIMULATED_POOL_COUNT = 200
IMBALANCED_POOL_COUNT = 40
TRAINED_POOL_COUNT = 50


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


def measure_real_data(cache_directory, directories):
    titles = (f"bias, {count or 'all'} samples | consistent" for count in SAMPLE_COUNTS)
    print(f"| data | {' | '.join(titles)} |\n|---|{'---:|' * 2 * len(SAMPLE_COUNTS)}")
    measurements = []
    for data in directories:
        measurements.append(measure_data(cache_directory, data))
        print(format_row(data.name, measurements[-1]), flush=True)
    print(format_row("all", np.concatenate(measurements, axis=1)))


def format_chance_scores(pools: Iterable[Pool]) -> str:
    ensembles = [build_ensemble(pool, Selection()) for pool in pools]
    estimates = np.array([ensemble.estimate.score for ensemble in ensembles])
    in_sample_score = np.mean([ensemble.selection_score for ensemble in ensembles])
    standard_error = estimates.std(ddof=1) / np.sqrt(len(estimates))
    return f"{estimates.mean():.3f} ± {standard_error:.3f} | {in_sample_score:.3f}"


def format_coverage(pairs: Iterable[tuple[Pool, Pool]]) -> str:
    """Return table cells of coverage and bias for pairs of a pool and its test samples."""
    differences = []
    for pool, test_pool in pairs:
        ensemble = build_ensemble(pool, Selection())
        logits = test_pool.get_member_logits(member.name for member in ensemble.members)
        true_score = compute_score("f1_macro", fuse_logits(ensemble.members, logits), test_pool.labels)
        estimate = ensemble.estimate
        differences.append(
            np.array([estimate.score, estimate.low, estimate.high, ensemble.selection_score]) - true_score
        )
    error, low, high, in_sample_bias = 100 * np.array(differences).T
    required_width = 2 * np.quantile(np.abs(error), 0.95)
    return (
        f"{len(error)} | {np.mean((low <= 0) & (high >= 0)):.1%} | {np.mean(high - low):.1f} "
        f"| {required_width:.1f} | {error.mean():+.2f} | {in_sample_bias.mean():+.2f}"
    )


def iter_simulated_pools(sample_count: int, group_size: int) -> Iterator[tuple[Pool, Pool]]:
    for seed in range(SIMULATED_POOL_COUNT):
        population = Population(member_count=20, class_count=2 + seed % 4, group_size=group_size, seed=seed)
        yield population.draw_pool(sample_count), population.draw_pool(max(20_000, 1000 * group_size), seed=1)


def iter_imbalanced_pools(class_sizes: tuple[int, ...]) -> Iterator[tuple[Pool, Pool]]:
    """Yield pools that range from hard to almost perfectly separable, with their test samples."""
    for seed in range(IMBALANCED_POOL_COUNT):
        population = Population(
            member_count=20, class_count=len(class_sizes), seed=seed, gain=1 + seed % 4 / 2
        )
        yield (
            population.draw_pool(sum(class_sizes), class_sizes=class_sizes),
            population.draw_pool(100 * sum(class_sizes), seed=1, class_sizes=class_sizes),
        )


def measure_simulated_pools(max_pool_count: int) -> None:
    """Print two Markdown tables: uninformative pools, and pools with a known true score."""
    print("| 300 members, 200 samples, chance 0.333 | estimate (± s.e.) | `selection_score` |")
    print("|---|---:|---:|")
    null_seeds = range(min(NULL_SEED_COUNT, max_pool_count))
    trained = [train_ridge_pools(seed)[0] for seed in null_seeds]
    for name, pools in {
        "random logits": [make_random_pool(seed) for seed in null_seeds],
        "trained out of fold on shuffled labels": trained,
        "the same, without the `fold` column": [replace(pool, folds=None) for pool in trained],
    }.items():
        print(f"| {name} | {format_chance_scores(pools)} |")

    print("\n| setting | pools | covered | width | width needed | bias | bias of `selection_score` |")
    print("|---|" + "---:|" * 6)
    for name, pairs in {
        "300 samples": iter_simulated_pools(300, 1),
        "1,500 samples": iter_simulated_pools(1500, 1),
        "600 samples in 60 groups": iter_simulated_pools(600, 10),
        "600 samples in 15 groups": iter_simulated_pools(600, 40),
        **{
            f"classes of {sizes[0]} and {sizes[1]}": iter_imbalanced_pools(sizes)
            for sizes in ((200, 3), (200, 5), (500, 10))
        },
        "600 samples, trained members": (
            train_ridge_pools(seed, member_count=20, sample_count=600, signal=0.15, test_count=5000)
            for seed in range(TRAINED_POOL_COUNT)
        ),
    }.items():
        print(f"| {name} | {format_coverage(islice(pairs, max_pool_count))} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(dest="source", required=True)
    real = subparsers.add_parser("real")
    real.add_argument("cache_directory", type=Path)
    real.add_argument("data", type=Path, nargs="+")
    subparsers.add_parser("simulated").add_argument("--max-pools", type=int, default=SIMULATED_POOL_COUNT)
    arguments = parser.parse_args()
    if arguments.source == "real":
        measure_real_data(arguments.cache_directory, arguments.data)
    else:
        measure_simulated_pools(arguments.max_pools)


if __name__ == "__main__":
    main()
