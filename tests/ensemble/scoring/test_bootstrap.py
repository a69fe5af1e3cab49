import numpy as np
import pytest
from scipy import stats

from ensemble.scoring.bootstrap import (
    bootstrap_scores,
    clip_interval,
    compute_interval,
    estimate_class_size_gain,
    score_with_interval,
)
from ensemble.scoring.metrics import METRICS

ACCURACY = METRICS["accuracy"]


def compute_accuracy_interval(is_correct, units):
    labels = np.zeros(len(is_correct), int)
    [draws] = bootstrap_scores(ACCURACY, 1.0 - is_correct[None], labels, units, np.ones(2, bool))
    return clip_interval(ACCURACY, compute_interval(is_correct.mean(), draws, units), len(is_correct))


@pytest.mark.parametrize("correct_count", [200, 340, 400])
def test_independent_samples_give_the_binomial_interval(correct_count):
    interval = compute_accuracy_interval((np.arange(400) < correct_count).astype(int), np.arange(400))
    assert (interval.low, interval.high) == pytest.approx(
        tuple(stats.binomtest(correct_count, 400).proportion_ci()), abs=0.006
    )


def test_few_groups_give_students_interval_over_their_means():
    means = np.array([0.5, 0.6, 0.65, 0.7, 0.75, 0.85])
    interval = compute_accuracy_interval(
        (np.arange(100) < 100 * means[:, None]).ravel().astype(int), np.arange(600) // 100
    )
    assert (interval.low, interval.high) == pytest.approx(
        stats.ttest_1samp(means, 0).confidence_interval(), abs=0.015
    )


@pytest.mark.parametrize("rare_count", [3, 5, 10])
@pytest.mark.parametrize("is_recalled", [False, True])
def test_a_rare_class_without_variance_gives_the_binomial_interval_of_its_recall(rare_count, is_recalled):
    labels = np.repeat([0, 1], [200, rare_count])
    interval = score_with_interval(
        "balanced_accuracy", np.eye(2)[labels * is_recalled], labels, np.arange(len(labels)), np.ones(2, bool)
    )
    recall = stats.binomtest(rare_count * is_recalled, rare_count).proportion_ci(method="exact")
    if is_recalled:
        assert (interval.low, interval.high) == pytest.approx(((1 + recall.low) / 2, 1))
    else:
        assert interval.high == pytest.approx((1 + recall.high) / 2)


@pytest.mark.parametrize(
    "metric", ["f1_macro", "accuracy", "balanced_accuracy", "mcc", "log_loss", "roc_auc"]
)
@pytest.mark.parametrize("bias", [0, 10])
@pytest.mark.filterwarnings("error")
def test_the_interval_contains_the_score_when_classes_are_absent(metric, bias):
    rng = np.random.default_rng(0)
    for sample_count in (1, 2, 5, 30):
        labels = rng.integers(3, size=sample_count)
        probabilities = rng.dirichlet([1 + 10 * bias, 1, 1, 1, 1], sample_count)
        interval = score_with_interval(
            metric, probabilities, labels, np.arange(sample_count), np.ones(5, bool)
        )
        assert interval.low - 1e-9 <= interval.score <= interval.high + 1e-9


@pytest.mark.parametrize(("unit_size", "expected"), [(1, 0.25 / 9.5), (5, 0.25 / 1.5)])
def test_the_class_size_gain_scales_the_odds_of_recall(unit_size, expected):
    # With u units, odds of 1 become u / (u - 1), which raises a recall of 0.5 by 0.25 / (u - 0.5).
    labels = np.arange(20) // 10
    outcomes = np.arange(20.0) % 2
    gain = estimate_class_size_gain(ACCURACY, outcomes, labels, np.arange(20) // unit_size, np.ones(2, bool))
    assert gain == pytest.approx(expected)
