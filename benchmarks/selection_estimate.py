"""The bias and coverage of the estimate, on pools with a known true score.

python -m benchmarks.selection_estimate
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ensemble.config import Selection
from ensemble.pool.pool import Pool
from ensemble.scoring.fusion import fuse_logits
from ensemble.scoring.metrics import compute_score
from ensemble.selection.build import build_ensemble
from tasks.runtime.cli import run_cli
from tasks.runtime.messages import result_logger
from tests.pools import Population, make_random_pool, train_ridge_pools

NULL_SEED_COUNT = 40
SIMULATED_POOL_COUNT = 200
IMBALANCED_POOL_COUNT = 40
TRAINED_POOL_COUNT = 50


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


def main() -> None:
    """Print two Markdown tables: uninformative pools, and pools with a known true score."""
    result_logger.info("| 300 members, 200 samples, chance 0.333 | estimate (± s.e.) | `selection_score` |")
    result_logger.info("|---|---:|---:|")
    trained = [train_ridge_pools(seed)[0] for seed in range(NULL_SEED_COUNT)]
    for name, pools in {
        "random logits": [make_random_pool(seed) for seed in range(NULL_SEED_COUNT)],
        "trained out of fold on shuffled labels": trained,
        "the same, without the `fold` column": [replace(pool, folds=None) for pool in trained],
    }.items():
        result_logger.info(f"| {name} | {format_chance_scores(pools)} |")

    result_logger.info(
        "\n| setting | pools | covered | width | width needed | bias | bias of `selection_score` |"
    )
    result_logger.info("|---|" + "---:|" * 6)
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
        result_logger.info(f"| {name} | {format_coverage(pairs)} |")


if __name__ == "__main__":
    run_cli(main)
