from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import f1_score, log_loss, roc_auc_score

from ensemble.config import MetricName, Selection
from ensemble.scoring.fusion import fuse_logits
from ensemble.scoring.metrics import METRICS
from ensemble.selection.build import build_ensemble
from ensemble.selection.cross_validation import cross_validate_selection
from ensemble.selection.evaluation import Predictor, predict_outcomes
from ensemble.selection.selector import select_members
from tests.pools import Population, make_pool, train_ridge_pools

POPULATION = Population(member_count=8, class_count=3)
POOL = POPULATION.draw_pool(200)


def predict_pool(pool, ensemble, calibration=1.0):
    return fuse_logits(
        ensemble.members, pool.get_member_logits(member.name for member in ensemble.members), calibration
    )


def test_members_trained_on_shuffled_labels_are_estimated_at_chance():
    ensembles = [
        build_ensemble(train_ridge_pools(seed, member_count=200)[0], Selection()) for seed in range(10)
    ]
    # Ten seeds have a standard error of 0.013. Selecting across folds gives 0.41.
    assert np.mean([ensemble.estimate.score for ensemble in ensembles]) == pytest.approx(1 / 3, abs=0.035)
    assert np.mean([ensemble.selection_score for ensemble in ensembles]) > 0.45


@pytest.mark.parametrize("group_size", [1, 10])
def test_the_interval_covers_the_test_score_in_most_runs(group_size):
    covered_count = 0
    for seed in range(20):
        population = replace(POPULATION, group_size=group_size, seed=seed)
        ensemble = build_ensemble(population.draw_pool(300), Selection())
        test_pool = population.draw_pool(10_000, seed=1)
        true_score = f1_score(
            test_pool.labels, predict_pool(test_pool, ensemble).argmax(axis=1), average="macro"
        )
        covered_count += ensemble.estimate.low <= true_score <= ensemble.estimate.high
        assert ensemble.estimate.high - ensemble.estimate.low < 0.25
    assert covered_count >= 17


@pytest.mark.parametrize("group_size", [1, 4])
def test_nothing_depends_on_the_order_of_rows_or_members_or_on_the_names_of_samples(group_size):
    pool = replace(POPULATION, group_size=group_size).draw_pool(200)
    rng = np.random.default_rng(0)
    pool.logits[1] = pool.logits[0]
    shuffled = replace(pool.take_subset(rng.permutation(8), rng.permutation(200)), samples=pool.samples)
    if group_size > 1:
        shuffled = replace(shuffled, groups=1000 - shuffled.groups)
    assert build_ensemble(shuffled, Selection()) == build_ensemble(pool, Selection())


@pytest.mark.parametrize("metric", ["f1_macro", "log_loss", "roc_auc"])
def test_many_classes_in_several_blocks_score_as_in_scikit_learn(metric):
    rng = np.random.default_rng(0)
    labels = np.arange(2100) % 130
    pool = make_pool(3 * np.eye(130)[labels] + rng.normal(size=(2, 2100, 130)), labels)
    members = select_members(pool, Selection(metric=metric))
    assert sorted(member.name for member in members) == ["m0", "m1"]
    rows = np.arange(len(labels))
    weighted_probabilities = [
        member.weight
        * softmax(pool.get_member_logits([member.name])[0].astype(float) / member.temperature, 1)
        for member in members
    ]
    probabilities = sum(weighted_probabilities)
    expected = {
        "f1_macro": lambda: f1_score(labels, probabilities.argmax(axis=1), average="macro"),
        "log_loss": lambda: log_loss(labels, probabilities),
        "roc_auc": lambda: roc_auc_score(labels, probabilities, multi_class="ovr"),
    }[metric]()
    [outcomes] = predict_outcomes(pool, [Predictor(members)], rows, METRICS[metric])
    assert METRICS[metric].score_outcomes(outcomes, labels) == pytest.approx(expected)


def test_an_adaptive_member_is_selected_but_excluded_from_the_estimate():
    logits = POOL.logits.copy()
    logits[0] = np.eye(3)[POOL.labels]
    pool = replace(POOL, logits=logits)
    with_adaptive = build_ensemble(pool, Selection(), pool.members[:1])
    without_adaptive = build_ensemble(pool.take_subset(np.arange(1, len(logits))), Selection())
    assert with_adaptive.members[0].name == pool.members[0]
    assert (with_adaptive.estimate, with_adaptive.baselines) == (
        without_adaptive.estimate,
        without_adaptive.baselines,
    )


def test_a_baseline_estimate_equals_the_estimate_of_that_method():
    for method, estimate in build_ensemble(POOL, Selection()).baselines.items():
        assert build_ensemble(POOL, Selection(method=method)).estimate == estimate


def test_calibration_lowers_log_loss_on_new_samples():
    ensemble = build_ensemble(POPULATION.draw_pool(1000), Selection())
    test_pool = POPULATION.draw_pool(5000, seed=1)
    raw, calibrated = (predict_pool(test_pool, ensemble, power) for power in (1, ensemble.calibration))
    assert log_loss(test_pool.labels, calibrated) < log_loss(test_pool.labels, raw)


def test_hard_votes_fuse_to_calibrated_confidence():
    def convert_to_votes(pool):
        return replace(pool, logits=np.eye(3, dtype=np.float32)[pool.logits.argmax(axis=2)])

    ensemble = build_ensemble(convert_to_votes(POPULATION.draw_pool(1000)), Selection())
    test_pool = POPULATION.draw_pool(5000, seed=1)
    probabilities = predict_pool(convert_to_votes(test_pool), ensemble, ensemble.calibration)
    assert probabilities.max(axis=1).mean() == pytest.approx(
        np.mean(probabilities.argmax(axis=1) == test_pool.labels), abs=0.03
    )


def test_a_pool_of_one_member_is_estimated_at_that_members_score():
    ensemble = build_ensemble(POOL.take_subset(members=np.array([3])), Selection())
    member_score = f1_score(POOL.labels, POOL.logits[3].argmax(axis=1), average="macro")
    assert [(member.name, member.weight) for member in ensemble.members] == [("m3", 1)]
    assert (ensemble.estimate.score, ensemble.selection_score) == pytest.approx((member_score, member_score))
    assert ensemble.mean_q is None


def test_the_lead_is_positive_when_the_ensembles_log_loss_is_lower():
    ensemble = build_ensemble(POPULATION.draw_pool(1000), Selection(metric="log_loss"))
    assert ensemble.lead.score == pytest.approx(
        ensemble.baselines["best_single"].score - ensemble.estimate.score
    )
    assert ensemble.lead.low > 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("metric", get_args(MetricName))
@pytest.mark.parametrize(
    ("labels", "folds", "groups"),
    [
        ([0, 1], None, None),
        ([0, 0, 0, 0, 1, 1, 1, 2], [0, 1] * 4, None),
        ([0, 1, 0, 1], [0, 0, 1, 1], [0, 0, 1, 1]),
        ([0, 1, 2, 1], None, [0, 0, 0, 0]),
    ],
    ids=["two samples", "a class of one", "a group a fold", "one group"],
)
def test_tiny_pools_get_an_interval_around_their_score(metric, labels, folds, groups):
    logits = np.random.default_rng(0).normal(size=(3, len(labels), 3))
    pool = make_pool(logits, *(values and np.array(values) for values in (labels, folds, groups)))
    estimate = build_ensemble(pool, Selection(metric=metric)).estimate
    assert estimate.low <= estimate.score <= estimate.high
    assert estimate.low < estimate.high


def test_members_accurate_in_one_fold_only_do_not_inflate_the_estimate():
    rng = np.random.default_rng(0)
    labels = np.arange(600) % 3
    folds = np.arange(600) // 200
    predictions = np.where(folds == np.arange(3)[:, None], labels, rng.integers(3, size=(3, 600)))
    pool = replace(make_pool(np.eye(3)[predictions], labels), folds=folds)
    ensemble = build_ensemble(pool, Selection(method="best_single"))
    assert ensemble.estimate.score == pytest.approx(1 / 3 + 2 / 9, abs=0.05)
    # `compare` reads the held-out outcomes. Here each fold selects its own faultless member.
    estimates = cross_validate_selection(pool, Selection(method="best_single"))
    assert (estimates.outcomes == labels[estimates.rows]).all()


def test_refit_logits_are_scored_but_never_selected_on():
    is_first = np.arange(len(POOL.members))[:, None, None] == 0
    perfect = 50 * np.eye(3, dtype=np.float32)[POOL.labels]
    worst_pool = replace(POOL, logits=np.where(is_first, -perfect, POOL.logits))
    selection = Selection(method="best_single")
    expected = build_ensemble(worst_pool, selection)
    unselected = build_ensemble(
        replace(worst_pool, refit_logits=np.where(is_first, perfect, POOL.logits)), selection
    )
    assert (unselected.members, unselected.estimate) == (expected.members, expected.estimate)
    ensemble = build_ensemble(
        replace(worst_pool, refit_logits=np.broadcast_to(perfect, POOL.logits.shape)), selection
    )
    assert (ensemble.members, ensemble.estimate.score) == (expected.members, 1)


def test_the_probe_baseline_is_that_members_own_score():
    pool = replace(POOL, members=("rgb-dinov2-112px-0a1b2c3d-s0-probe", *POOL.members[1:]))
    expected = f1_score(pool.labels, pool.logits[0].argmax(axis=1), average="macro")
    assert build_ensemble(pool, Selection()).probe.score == pytest.approx(expected)
    assert build_ensemble(POOL, Selection()).probe is None
