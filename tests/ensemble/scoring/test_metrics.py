from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from ensemble.config import MetricName
from ensemble.scoring.confusion import compute_class_rates, compute_confusion_matrix
from ensemble.scoring.metrics import METRICS, compute_score
from ensemble.scoring.votes import count_votes

pytestmark = pytest.mark.filterwarnings("ignore:::sklearn")
parametrize_metric = pytest.mark.parametrize("metric", get_args(MetricName))


@st.composite
def draw_predictions(draw):
    """Return probabilities and labels. Few levels give ties; few samples give absent classes."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    class_count = draw(st.integers(2, 5))
    sample_count = draw(st.integers(2, 30))
    level_count = draw(st.sampled_from([2, 1000]))
    counts = rng.integers(1, level_count + 1, (sample_count, class_count))
    labels = np.r_[0, 1, rng.integers(class_count, size=sample_count - 2)]
    return counts / counts.sum(axis=1, keepdims=True), labels


def compute_reference_score(metric, probabilities, labels, weights=None):
    if metric == "log_loss":
        return reference.log_loss(
            labels, probabilities, labels=range(probabilities.shape[1]), sample_weight=weights
        )
    if metric == "roc_auc":
        return np.mean(
            [
                reference.roc_auc_score(
                    labels == class_index, probabilities[:, class_index], sample_weight=weights
                )
                for class_index in set(labels)
            ]
        )
    if metric == "kappa":
        return reference.cohen_kappa_score(
            labels,
            probabilities.argmax(axis=1),
            labels=range(probabilities.shape[1]),
            weights="quadratic",
            sample_weight=weights,
        )
    if metric == "f1_macro":
        return reference.f1_score(
            labels, probabilities.argmax(axis=1), average="macro", sample_weight=weights
        )
    function = {
        "accuracy": reference.accuracy_score,
        "balanced_accuracy": reference.balanced_accuracy_score,
        "mcc": reference.matthews_corrcoef,
    }[metric]
    return function(labels, probabilities.argmax(axis=1), sample_weight=weights)


@parametrize_metric
@given(draw_predictions())
def test_single_and_batched_scores_equal_scikit_learns(metric, case):
    probabilities, labels = case
    sets = np.array([probabilities, probabilities[::-1]])
    expected = [compute_reference_score(metric, set_probabilities, labels) for set_probabilities in sets]
    assert compute_score(metric, probabilities, labels) == pytest.approx(expected[0])
    blocks = [sets.mT, np.ascontiguousarray(sets.mT)]  # Both memory layouts.
    assert METRICS[metric].score_many(blocks, labels) == pytest.approx(2 * expected)


@parametrize_metric
@given(draw_predictions())
def test_reweighted_scores_equal_scikit_learns_with_sample_weights(metric, case):
    probabilities, labels = case
    weights = np.random.default_rng(0).exponential(size=(1, len(labels)))
    expected = compute_reference_score(metric, probabilities, labels, weights[0])
    outcomes = METRICS[metric].extract_outcomes(probabilities, labels)
    assert METRICS[metric].score_reweighted(outcomes, labels, weights)[0] == pytest.approx(expected, abs=1e-9)


@given(draw_predictions())
def test_an_unscored_class_is_excluded_from_the_average_but_its_errors_count(case):
    probabilities, labels = case
    scored = np.arange(probabilities.shape[1]) < 2
    predicted = probabilities.argmax(axis=1)
    expected = {
        "f1_macro": reference.f1_score(labels, predicted, labels=[0, 1], average="macro"),
        "balanced_accuracy": reference.recall_score(labels, predicted, labels=[0, 1], average="macro"),
        "roc_auc": np.mean(
            [
                reference.roc_auc_score(labels == class_index, probabilities[:, class_index])
                for class_index in (0, 1)
            ]
        ),
    }
    assert {
        metric: compute_score(metric, probabilities, labels, scored) for metric in expected
    } == pytest.approx(expected)


@given(draw_predictions())
def test_confusion_has_true_classes_in_rows(case):
    probabilities, labels = case
    predicted = probabilities.argmax(axis=1)
    class_count = probabilities.shape[1]
    expected = reference.confusion_matrix(labels, predicted, labels=range(class_count))
    assert (compute_confusion_matrix(predicted, labels, class_count) == expected).all()


@given(draw_predictions())
def test_class_rates_equal_scikit_learns(case):
    probabilities, labels = case
    predicted = probabilities.argmax(axis=1)
    classes = range(probabilities.shape[1])
    *expected, _ = reference.precision_recall_fscore_support(
        labels, predicted, labels=classes, zero_division=np.nan
    )
    negatives = reference.multilabel_confusion_matrix(labels, predicted, labels=classes)[:, 0]
    expected.append(negatives[:, 0] / negatives.sum(axis=1))
    np.testing.assert_allclose(
        compute_class_rates(compute_confusion_matrix(predicted, labels, len(classes))), expected
    )


def test_smooth_f1_of_a_worked_example():
    # Cubed and renormalised, the rows are (8/9, 1/9) and (1/2, 1/2).
    first = 2 * (8 / 9) / (1 + 8 / 9 + 1 / 2)
    second = 2 * (1 / 2) / (1 + 1 / 9 + 1 / 2)
    counts = count_votes([np.array([[[2 / 3, 0.5], [1 / 3, 0.5]]])], np.array([0, 1]), power=3)
    [score] = METRICS["f1_macro"].score_counts(counts, None)
    assert score == pytest.approx((first + second) / 2)


@parametrize_metric
def test_chance_is_the_best_score_without_information_and_the_sign_points_away_from_it(metric):
    rng = np.random.default_rng(0)
    frequencies = np.array([0.5, 0.3, 0.2])
    labels, guesses = rng.choice(3, (2, 20_000), p=frequencies)
    # Macro F1 is highest for guesses at the class frequencies, and the others for the frequencies themselves.
    probabilities = np.eye(3)[guesses] if metric == "f1_macro" else np.tile(frequencies, (len(labels), 1))
    chance = METRICS[metric].compute_chance(frequencies, np.ones(3, bool))
    assert chance == pytest.approx(compute_reference_score(metric, probabilities, labels), abs=0.01)
    perfect = compute_score(metric, np.eye(3)[labels], labels)
    assert perfect == pytest.approx(METRICS[metric].maximum if METRICS[metric].sign > 0 else 0)
