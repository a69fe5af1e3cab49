import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn.metrics import average_precision_score, roc_auc_score

from ensemble.scoring.class_scores import score_class
from ensemble.scoring.thresholds import Threshold, fit_lower_bound, predict_classes


@given(st.integers(0, 2**32), st.integers(2, 150), st.sampled_from([1, 3, 1000]))
def test_areas_equal_scikit_learns_with_any_ties(seed, count, level_count):
    rng = np.random.default_rng(seed)
    scores = rng.integers(level_count, size=count) / level_count
    is_positive = np.r_[True, False, rng.random(count - 2) < 0.3]
    _, auc, precision = score_class(scores, is_positive, np.arange(count) // 3)
    assert auc.score == pytest.approx(roc_auc_score(is_positive, scores))
    assert precision.score == pytest.approx(average_precision_score(is_positive, scores))
    assert 0 <= auc.low <= auc.score <= auc.high <= 1


@pytest.mark.parametrize(("group_count", "group_size"), [(30, 8), (240, 1)])
def test_the_interval_of_an_auc_covers_with_related_samples(group_count, group_size):
    rng = np.random.default_rng(0)
    groups = np.arange(group_count).repeat(group_size)
    is_positive = groups % 3 == 0
    true_auc = norm.cdf(1.5 / 2)
    intervals = [
        score_class(
            1.5 * is_positive + rng.normal(size=group_count)[groups] + rng.normal(size=240),
            is_positive,
            groups,
        ).auc
        for _ in range(60)
    ]
    assert np.mean([interval.low <= true_auc <= interval.high for interval in intervals]) >= 0.88
    assert np.mean([interval.high - interval.low for interval in intervals]) < 6 * np.std(
        [interval.score for interval in intervals]
    )


@pytest.mark.parametrize(("count", "rate"), [(25, 0.9), (33, 0.97), (200, 0.95)])
def test_new_scores_reach_the_bound_at_the_target_rate(count, rate):
    samples = np.random.default_rng(0).random((1000, count))
    bounds = np.array([fit_lower_bound(scores, rate) for scores in samples])
    assert 1 - bounds.mean() == pytest.approx(rate, abs=0.005)
    assert (samples >= bounds[:, None]).mean(axis=1).min() >= rate


def test_below_the_threshold_the_top_one_of_the_other_classes_is_predicted():
    probabilities = np.array([[0.1, 0.7, 0.2], [0.1, 0.8, 0.1], [0.3, 0.6, 0.1]])
    assert predict_classes(probabilities, Threshold(1, 0.8)).tolist() == [2, 1, 0]
    assert predict_classes(probabilities, Threshold(0, 0.3)).tolist() == [1, 1, 0]
