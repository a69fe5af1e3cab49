"""The order of a pool's class columns affects no result, even where classes tie exactly."""

import csv
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from sklearn.metrics import f1_score

from ensemble.config import Method, MetricName, Selection
from ensemble.pool.readers import read_pool
from ensemble.report.paper import format_paper_tables
from ensemble.selection.build import build_ensemble
from ensemble.selection.selector import select_members
from tests.pools import make_pool, write_parquet

CLASSES = "1", "01", "2", "10", "b"  # The first two have the same natural sort key.


def make_tied_pool(seed):
    """Return a pool with three levels of logits, so that many samples have a tie for the top class."""
    rng, labels = np.random.default_rng(seed), np.arange(60) % 5
    logits = rng.integers(2, size=(4, 60, 5)) + np.eye(5)[labels]
    return replace(make_pool(logits, labels, np.arange(60) // 30), classes=CLASSES)


def permute_classes(pool, order):
    classes = tuple(pool.classes[index] for index in order)
    return replace(
        pool, classes=classes, labels=np.argsort(order)[pool.labels], logits=pool.logits[..., order]
    )


def write_csv(path, pool):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["member", "sample", "label", "fold", *(f"p_{name}" for name in pool.classes)])
        for member, logits in zip(pool.members, pool.logits, strict=True):
            for sample, label, fold, row in zip(pool.samples, pool.labels, pool.folds, logits, strict=True):
                writer.writerow([member, sample, pool.classes[label], fold, *(row / row.sum())])


@pytest.mark.parametrize("metric", get_args(MetricName))
@pytest.mark.parametrize(("seed", "method"), list(enumerate(get_args(Method))))
def test_permuted_classes_give_the_same_ensemble(seed, method, metric):
    pool, selection = (
        make_tied_pool(seed),
        Selection(method=method, metric=metric, unscored=("2",), order=CLASSES),
    )
    permuted = permute_classes(pool, np.random.default_rng(seed).permutation(5))
    assert permuted.classes != pool.classes
    expected = build_ensemble(pool, selection).model_copy(update={"classes": permuted.classes})
    assert build_ensemble(permuted, selection) == expected
    assert tuple(select_members(permuted, selection)) == expected.members


@pytest.mark.parametrize(("name", "write_pool"), [("pool.csv", write_csv), ("pool.parquet", write_parquet)])
def test_permuted_columns_of_a_file_give_the_same_ensemble(tmp_path, name, write_pool):
    ensembles = []
    for order in ([0, 1, 2, 3, 4], [4, 1, 3, 0, 2]):
        pool = permute_classes(make_tied_pool(0), order)
        write_pool(tmp_path / name, pool)
        ensemble = build_ensemble(read_pool(tmp_path / name), Selection())
        assert ensemble.classes == pool.classes
        ensembles.append(ensemble.model_dump(exclude={"classes"}))
    assert ensembles[0] == ensembles[1]


def test_a_tie_goes_to_the_first_name_in_natural_order_whatever_the_label():
    labels = np.array([0] * 20 + [1] * 10)
    pool = replace(make_pool(np.zeros((1, 30, 2)), labels), classes=("c10", "c9"))
    ensemble = build_ensemble(pool, Selection())
    expected = f1_score(labels, np.ones_like(labels), average="macro")
    assert (ensemble.estimate.score, ensemble.selection_score) == pytest.approx((expected, expected))


def test_permuted_classes_give_the_same_paper_tables():
    pool = make_tied_pool(0)
    arguments = {"net": {"luma": list(pool.members)}}, {"pair": {"luma": 2}}, "b", Selection()
    assert format_paper_tables(permute_classes(pool, [4, 1, 3, 0, 2]), *arguments) == format_paper_tables(
        pool, *arguments
    )
