"""The held-out score of every selection method.

python -m benchmarks.selection RUN|POOL...
"""

from pathlib import Path
from typing import get_args
from unittest.mock import patch

import numpy as np

from ensemble.arrays import Floats
from ensemble.config import Baseline, Method, Selection
from ensemble.pool.pool import Pool
from ensemble.pool.readers import read_pool
from ensemble.scoring.fusion import fuse_logits
from ensemble.scoring.metrics import compute_score
from ensemble.selection.selector import Selector
from ensemble.selection.splits import get_unit_indices
from tasks.runtime.cli import run_cli
from tasks.runtime.messages import result_logger

METHODS: tuple[Method, ...] = (Selection().method, *get_args(Baseline))
SPLIT_COUNT = 30


def compute_held_out_scores(pool: Pool, selection_size: int) -> Floats:
    """Return macro F1 in points: (methods, splits), selecting on about `selection_size` samples.

    Groups are never split. The last row is the default method without its penalty on Q.
    """
    rows = pool.get_canonical_order()
    units = get_unit_indices(pool, rows)
    scores = np.empty((len(METHODS) + 1, SPLIT_COUNT))
    for split in range(SPLIT_COUNT):
        ranks = np.random.default_rng(split).permutation(units.max() + 1)[units]
        selection_mask = ranks <= min(np.sort(ranks)[selection_size - 1], ranks.max() - 1)
        selector = Selector(pool, rows[selection_mask], Selection())
        held_out_pool = pool.take_subset(rows=rows[~selection_mask])
        selections = list(map(selector.run_method, METHODS))
        with patch("ensemble.selection.methods._Q_PENALTY", 0):
            selections.append(selector.run_method(METHODS[0]))
        for index, members in enumerate(selections):
            probabilities = fuse_logits(
                members, held_out_pool.get_member_logits(member.name for member in members)
            )
            scores[index, split] = 100 * compute_score("f1_macro", probabilities, held_out_pool.labels)
    return scores


def main(pools: list[Path]) -> None:
    """Print a Markdown table of held-out macro F1, over the same random splits for every method."""
    header = ["pool", "members", "selection samples", *METHODS, "without Q", "− best baseline (± s.e.)"]
    table = [header, ["---", *["---:"] * (len(header) - 1)]]
    means = []
    for path in pools:
        pool = read_pool(path)
        is_training = [not sample.startswith("test/") for sample in pool.samples]
        pool = pool.take_subset(rows=np.flatnonzero(is_training))
        half = len(pool.samples) // 2
        for selection_size in [half]:
            scores = compute_held_out_scores(pool, selection_size)
            means.append(mean := scores.mean(axis=1))
            gains = scores[0] - scores[1 + mean[1:-1].argmax()]
            table.append(
                [
                    *(
                        path.name,
                        str(len(pool.members)),
                        f"{selection_size:,}",
                        *(f"{value:.2f}" for value in mean),
                    ),
                    f"{gains.mean():+.2f} ± {gains.std(ddof=1) / np.sqrt(SPLIT_COUNT):.2f}",
                ]
            )
    mean = np.mean(means, axis=0)
    table.append(["mean", "", "", *(f"{value:.2f}" for value in mean), f"{mean[0] - mean[1:-1].max():+.2f}"])
    for row in table:
        result_logger.info(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    run_cli(main)
