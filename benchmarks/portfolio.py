"""Learn the frozen portfolio for large images by replay, and judge it leaving one data set out.

    python -m benchmarks.portfolio CACHE_DIRECTORY TRAINING_DATA... [--write]

A table of frozen candidates is fitted on a subsample of each data set. Every order of the backbones, with
every time fraction, is then replayed at several budgets. --write stores the best as the product's portfolio.
Features and scores stay in CACHE_DIRECTORY, so the same command resumes.
"""

import argparse
import json
from itertools import permutations, product
from pathlib import Path

import numpy as np

from benchmarks.frozen_pools import extract_candidate, fit_pool, load_samples
from ensemble.config import Selection
from ensemble.scoring.metrics import compute_score
from ensemble.selection.evaluation import fit_fused_calibration, predict_rows
from ensemble.selection.selector import select_members
from search.strategies.portfolio import LEARNED_PORTFOLIO_PATH

SAMPLE_COUNT = 360
TABLE = {
    "dinov2": (84, 112, 154, 224),
    "convnext": (96, 160, 224),
    "resnet18": (64, 128),
}
# The sizes that the product chooses from. The table has fewer, to limit its time.
SIZES = {
    "dinov2": list(range(70, 225, 14)),
    "convnext": list(range(96, 225, 32)),
    "resnet18": [32, 48, 64, 80, 96, 112, 128, 160],
}
# The time of a forward pass at 224 px on the AVX2 CPU, relative to DINOv2-S.
COSTS = {"dinov2": 1.0, "convnext": 0.82, "resnet18": 0.36}
BUDGETS = np.geomspace(0.25, 3.5, 9)  # In the same unit. On the suite, 75 s gives about 0.35 and 300 s 1.8.
FRACTIONS = 0.4, 0.65, 0.85, 1.0


def plan_candidates(portfolio, budget, sizes):
    """Return the (backbone, size) pairs that a search runs: each at the largest size in its time fraction."""
    chosen = []
    for backbone, fraction in portfolio:
        costs = {size: COSTS[backbone] * (size / 224) ** 2 for size in sizes[backbone]}
        fitting = [size for size, cost in costs.items() if cost <= fraction * budget]
        if size := max(fitting, default=None if chosen else min(costs)):  # There is always one member.
            chosen.append((backbone, size))
            budget -= costs[size]
    return tuple(sorted(chosen))


def list_portfolios():
    return [
        tuple(zip(order, (*fractions, 1.0), strict=True))
        for order in permutations(TABLE)
        for fractions in product(FRACTIONS, repeat=len(TABLE) - 1)
    ]


def score_plans(cache_directory, data, portfolios):
    """Return the errors (portfolios, budgets, Brier score or 1 − F1), relative to the linear probe's."""
    path = cache_directory / data.parent.name / "errors.json"
    if path.exists():
        return np.array(json.loads(path.read_text()))
    dataset = load_samples([data], SAMPLE_COUNT)
    extractions = {
        (backbone, size): extraction
        for backbone, sizes in TABLE.items()
        for size in sizes
        if (extraction := extract_candidate(dataset, backbone, size, path.parent))
    }
    sizes = {backbone: [size for name, size in extractions if name == backbone] for backbone in TABLE}
    rows = np.arange(len(dataset.ids))
    pool = fit_pool(dataset, extractions.values(), rows)
    sample_weights = 1 / np.bincount(pool.labels)[pool.labels]

    def compute_errors(names):
        subset = pool.take_subset(np.flatnonzero(np.isin(pool.members, names)))
        members = select_members(subset, Selection())
        subset = subset.use_refit_logits()
        probabilities = predict_rows(subset, members, rows, fit_fused_calibration(subset, members, rows))
        brier = np.square(probabilities - np.eye(len(pool.classes))[pool.labels]).sum(axis=1)
        return np.array(
            [
                np.average(brier, weights=sample_weights),
                1 - compute_score("f1_macro", probabilities, pool.labels),
            ]
        )

    reference = compute_errors([extractions["dinov2", max(sizes["dinov2"])].candidate.members["probe"]])
    plans = [[plan_candidates(portfolio, budget, sizes) for budget in BUDGETS] for portfolio in portfolios]
    errors = {
        plan: (
            compute_errors([name for key in plan for name in extractions[key].candidate.members.values()])
            / reference
        ).tolist()
        for plan in {plan for budget_plans in plans for plan in budget_plans}
    }
    table = [[errors[plan] for plan in budget_plans] for budget_plans in plans]
    path.write_text(json.dumps(table))
    return np.array(table)


def format_portfolio(portfolio):
    lines = [
        "# The frozen entries for large images. `python -m benchmarks.portfolio --write` generates this file."
    ]
    for index, (backbone, fraction) in enumerate(portfolio):
        entry = {"id": backbone, "images": "large", "backbone": backbone, "sizes": SIZES[backbone]}
        entry |= {"max_time_fraction": fraction, "colorization_index": index}
        lines += ["", "[[frozen]]", *(f"{key} = {json.dumps(value)}" for key, value in entry.items())]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cache_directory", type=Path)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    portfolios = list_portfolios()
    # (data sets, portfolios, Brier score or 1 − F1), averaged over the budgets.
    errors = np.array(
        [score_plans(arguments.cache_directory, data, portfolios) for data in arguments.data]
    ).mean(2)
    print("| data | learned without it | mean portfolio | best for it |\n|---|---:|---:|---:|")
    rows = []
    for index, data in enumerate(arguments.data):
        choice = np.delete(errors, index, axis=0).mean(axis=0)[:, 0].argmin()  # F1 is too noisy to choose by.
        f1_errors = errors[index, :, 1]
        rows.append([f1_errors[choice], f1_errors.mean(), f1_errors.min()])
        print(f"| {data.parent.name} | {' | '.join(f'{value:.2f}' for value in rows[-1])} |")
    print(f"| mean | {' | '.join(f'{value:.2f}' for value in np.mean(rows, axis=0))} |")
    text = format_portfolio(portfolios[errors.mean(axis=0)[:, 0].argmin()])
    print(text)
    if arguments.write:
        LEARNED_PORTFOLIO_PATH.write_text(text)


if __name__ == "__main__":
    main()
