from dataclasses import fields, replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.sparse import coo_array
from scipy.spatial.distance import cdist
from scipy.special import softmax

from ensemble.artifacts.schema import Validation
from ensemble.inference.counts import write_proportions
from ensemble.inference.predictions import Predictions
from ensemble.uncertainty.conformal import compute_prediction_sets, summarize_label_probabilities
from ensemble.uncertainty.proportions import _draw_rates, estimate_proportions
from ensemble.uncertainty.unknown_samples import ReferenceSet, score_unknown


@pytest.mark.parametrize("calibration_count", [300, 7000])
@pytest.mark.parametrize("coverage", [0.9, 0.95])
def test_sets_reach_their_coverage_with_overconfident_probabilities(calibration_count, coverage):
    rng = np.random.default_rng(0)
    rates = []
    for _ in range(20):
        labels = rng.integers(6, size=calibration_count + 2000)
        probabilities = softmax(4 * (rng.normal(size=(len(labels), 6)) + 1.5 * np.eye(6)[labels]), axis=1)
        stored = summarize_label_probabilities(probabilities[np.arange(len(labels)), labels][2000:])
        sets = compute_prediction_sets(probabilities[:2000], stored, coverage)
        rates.append(sets[np.arange(2000), labels[:2000]].mean())
    assert np.mean(rates) == pytest.approx(coverage, abs=0.008)


def test_a_set_always_holds_the_prediction():
    sets = compute_prediction_sets(np.array([[0.3, 0.4, 0.3]]), [0.9] * 99, 0.9)
    assert sets.tolist() == [[False, True, False]]


def test_proportions_invert_a_known_confusion_matrix():
    confusion = np.array([[8000, 2000], [1000, 9000]])
    # 30% of the first class gives 0.3 × 0.8 + 0.7 × 0.1 = 31% of such predictions.
    estimate, *_ = estimate_proportions(np.array([[3100, 6900], [500, 9500]]), confusion, 20_000)
    np.testing.assert_allclose(estimate, [[0.3, 0.7], [0, 1]], atol=1e-3)


def test_intervals_of_proportions_cover_the_truth():
    rng = np.random.default_rng(0)
    rates = np.array([[0.8, 0.15, 0.05], [0.2, 0.7, 0.1], [0.05, 0.05, 0.9]])
    is_covered = []
    for _ in range(8):
        truth = rng.dirichlet([2, 2, 2], 10)
        _, low, high = estimate_proportions(
            rng.multinomial(200, truth @ rates), rng.multinomial(150, rates), 450
        )
        is_covered.append((low <= truth) & (truth <= high))
    assert 0.9 <= np.mean(is_covered) <= 0.995


def test_drawn_confusion_rates_follow_the_dirichlet_distribution():
    confusion = np.array([[6.0, 2, 0], [0, 3, 0], [0, 0, 0]])
    matrix = _draw_rates(coo_array(confusion), 4000, np.random.default_rng(0)).tocoo()
    draws = np.zeros((4000, 3, 3))
    draws[matrix.row // 3, matrix.row % 3, matrix.col % 3] = matrix.data
    for row, counts in enumerate(confusion):
        expected = stats.dirichlet(counts + 1 / 3)
        np.testing.assert_allclose(draws[:, row].mean(axis=0), expected.mean(), atol=0.02)
        np.testing.assert_allclose(draws[:, row].var(axis=0), expected.var(), rtol=0.2)


def test_the_work_of_a_draw_is_linear_in_the_class_count():
    assert _draw_rates(coo_array(20 * np.eye(500)), 1, np.random.default_rng(0)).nnz <= 5 * 500


def test_five_percent_of_new_groups_are_flagged_although_groups_are_tight():
    rng = np.random.default_rng(0)
    units = np.arange(1600) // 4
    embeddings = rng.normal(size=(400, 8))[units] + 0.01 * rng.normal(size=(1600, 8))
    reference = ReferenceSet(embeddings, np.arange(1600), units)
    scores, _ = score_unknown([reference], [rng.normal(size=(4000, 8))])
    assert np.mean(scores > 1) == pytest.approx(0.05, abs=0.02)
    assert (score_unknown([reference], [rng.normal(4, size=(100, 8))])[0] > 1).all()


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_and_variable_class_keeps_its_proportion_and_foreign_samples_are_left_out(seed, tmp_path):
    rng = np.random.default_rng(seed)

    def draw_embeddings(common_count, rare_count):
        return np.vstack([rng.normal(size=(common_count, 64)), rng.normal(3, 1.8, (rare_count, 64))])

    reference = ReferenceSet(draw_embeddings(1500, 12), np.arange(1512), np.arange(1512))
    scores, rows = score_unknown(
        [reference], [np.vstack([draw_embeddings(2480, 20), rng.normal(-3, 2, (50, 64))])]
    )
    assert np.mean(scores[2480:2500] > 1) <= 0.3
    assert (scores[2500:] > 1).all()
    probabilities = np.eye(2).repeat([2480, 70], axis=0)
    predictions = replace(
        Predictions(*[None] * len(fields(Predictions))),
        classes=("common", "rare"),
        probabilities=probabilities,
        ood_scores=scores,
        neighbor_rows=rows,
        groups=["a"] * 2550,
    )
    confusion = ("common", "common", 1500), ("rare", "rare", 12)
    write_proportions(
        tmp_path / "p.csv",
        predictions,
        Validation(confusion=confusion, unit_count=1512, label_probabilities=()),
    )
    assert pd.read_csv(tmp_path / "p.csv")["proportion"][1] == pytest.approx(0.008, abs=0.001)


def test_neighbors_are_the_nearest_rows_over_all_folds():
    rng = np.random.default_rng(0)
    embeddings, queries = rng.normal(size=(30, 5)), rng.normal(size=(10, 5))
    embeddings /= embeddings.std(axis=0)
    _, rows = score_unknown([ReferenceSet(embeddings, 100 + np.arange(30), np.arange(30))], [queries])
    assert (rows == 100 + cdist(queries, embeddings).argsort(axis=1)[:, :3]).all()
