import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import accuracy_score, f1_score, precision_recall_fscore_support, recall_score

from ensemble.config import Selection
from ensemble.pool.pool import Pool
from ensemble.report.paper import format_paper_tables

COLUMNS = {"net": {"luma": ["l0", "l1"], "means": ["m0"]}}


def make_pool(classes):
    rng = np.random.default_rng(0)
    labels = rng.integers(len(classes), size=200)
    logits = (rng.normal(size=(3, 200, len(classes))) + np.eye(len(classes))[labels]).astype(np.float32)
    return Pool(("l0", "l1", "m0"), tuple(map(str, range(200))), classes, labels, logits, np.arange(200) % 4)


def parse_row(text, first_cell):
    line = next(line for line in text.splitlines() if line.startswith(f"| {first_cell} |"))
    return [float(cell) for cell in line.strip("| ").split(" | ")[1:]]


def test_a_fixed_ensemble_is_the_sum_of_softmax_scores_of_the_first_seeds():
    pool = make_pool(("a", "b", "other"))
    ensembles = {"mixed": {"luma": 1, "means": 1}, "luma(10)": {"luma": 10}}
    text = format_paper_tables(pool, COLUMNS, ensembles, None, Selection(unscored=("other",)))
    predicted = softmax(pool.logits[[0, 2]], 2).sum(0).argmax(1)
    (n00, n01), (n10, n11) = np.histogram2d(*(pool.logits[[0, 2]].argmax(2) == pool.labels) * 1, bins=2)[0]
    q = (n11 * n00 - n01 * n10) / (n11 * n00 + n01 * n10)
    f1 = [f1_score(pool.labels, predicted, average="macro", labels=labels) for labels in ([0, 1, 2], [0, 1])]
    assert parse_row(text, "mixed")[:4] == pytest.approx([2, q, *f1], abs=6e-4)
    per_class = np.array(precision_recall_fscore_support(pool.labels, predicted, average=None))[:3, 1]
    assert parse_row(text, "b")[:3] == pytest.approx(per_class, abs=6e-4)
    assert "Too few seeds or colorizations to form: luma(10)." in text


def test_fold_metrics_agree_with_scikit_learn():
    pool = make_pool(("ill", "well"))
    text = format_paper_tables(pool, {"net": {"luma": ["l0"]}}, {}, "ill", Selection())
    expected = []
    for fold in range(4):
        pair = pool.labels[pool.folds == fold], pool.logits[0, pool.folds == fold].argmax(1)
        recalls = recall_score(*pair, average=None)
        expected.append(100 * np.array([accuracy_score(*pair), *recalls, f1_score(*pair, pos_label=0)]))
        assert parse_row(text, fold) == pytest.approx(expected[-1], abs=6e-3)
    assert parse_row(text, "net") == pytest.approx(np.mean(expected, 0), abs=6e-3)


def test_class_names_are_escaped():
    text = format_paper_tables(make_pool(("<b>|x", "y")), COLUMNS, {"one": {"luma": 1}}, None, Selection())
    assert r"| \<b\>\|x |" in text
    assert "<b>" not in text
