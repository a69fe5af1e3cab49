"""The linear probe, confounders and the learning curve, on simulated features."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.utils.class_weight import compute_sample_weight

from ensemble.guidance.confounders import find_confounders, is_categorical, predicts_label
from ensemble.guidance.learning_curve import compute_learning_curve
from ensemble.guidance.probe import Probe, list_fold_splits, predict_ridge, standardize_features
from ensemble.scoring.metrics import METRICS


def simulate(seed, label_effect=1.0, site_effect=0.0, agreement=0.85, group_size=1, width=24):
    """Return a probe of 400 samples, and their sites. A group has one label, site and offset."""
    rng = np.random.default_rng(seed)
    groups = np.arange(400) // group_size
    labels = rng.integers(2, size=400)[groups]
    sites = labels ^ (rng.random(400) > agreement)[groups]
    features = rng.normal(size=(400, width)) + rng.normal(size=(400, width))[groups]
    features[:, 0] += label_effect * labels
    features[:, 1:5] += site_effect * sites[:, None]
    probe = Probe(standardize_features(features), labels, groups % 3, groups, 2, METRICS["accuracy"].score)
    return probe, sites.astype(str)


def test_the_probe_is_weighted_ridge_regression():
    probe, _ = simulate(0)
    actual = predict_ridge(probe.features, probe.labels[:, None], list_fold_splits(probe.folds), probe.labels)
    is_training = probe.folds != 0
    inputs = np.column_stack([probe.features, np.ones(400)])
    weights = compute_sample_weight("balanced", probe.labels[is_training])
    model = Ridge(0.2, fit_intercept=False)
    model.fit(inputs[is_training], probe.labels[is_training], weights)
    np.testing.assert_allclose(actual[~is_training, 0], model.predict(inputs[~is_training]), atol=1e-4)


def test_a_planted_site_is_reported_with_its_drop_and_shuffled_columns_are_not():
    scores = []
    for seed in range(30):
        probe, sites = simulate(seed, label_effect=0, site_effect=3)
        rng = np.random.default_rng(seed)
        columns = {
            "site": sites,
            "shuffled": rng.permutation(sites),
            "ward": rng.integers(9, size=400).astype(str),
        }
        [confounder] = find_confounders(probe, columns)
        assert confounder.column == "site"
        scores.append((confounder.unseen_score, confounder.control_score))
    unseen_score, control_score = np.mean(scores, axis=0)
    assert control_score > 0.7
    assert unseen_score < 0.55  # The features hold no label.


@pytest.mark.parametrize(
    "options",
    [
        {"label_effect": 3},  # The features reveal the site only through the label.
        {"site_effect": 3, "agreement": 0.5},  # The site does not predict the label.
        {"site_effect": 3, "agreement": 0.5, "group_size": 20},
    ],
)
def test_a_column_that_meets_one_condition_is_not_reported(options):
    reports = [
        find_confounders(probe, {"site": sites})
        for probe, sites in (simulate(seed, **options) for seed in range(50))
    ]
    assert sum(map(len, reports)) <= 1


def test_classes_that_a_value_lacks_are_no_drop():
    probe, _ = simulate(0, label_effect=4)
    has_symptom = (probe.labels == 1) & (probe.features[:, 9] > 0)
    [confounder] = find_confounders(probe, {"symptom": has_symptom.astype(str)})
    assert confounder.unseen_score < 0.6
    assert abs(confounder.drop) < 0.05


def test_a_site_that_holds_one_class_is_reported_without_a_score_on_unseen_sites():
    probe, sites = simulate(0, agreement=1)
    [confounder] = find_confounders(probe, {"site": sites})
    assert confounder.unseen_score is None


def test_two_sites_can_predict_forty_classes():
    rows = np.arange(2000)
    labels = rows % 40
    sites = (labels + (np.random.default_rng(0).random(2000) < 0.2)) % 2
    assert predicts_label(sites, labels, rows % 3, rows)
    assert not predicts_label(np.random.default_rng(0).permutation(sites), labels, rows % 3, rows)


def test_ids_and_measurements_are_not_categorical():
    numbers = np.arange(1000)
    assert is_categorical((numbers % 30).astype(str))
    assert is_categorical(["", "yes"] * 50)
    for cells in (
        np.char.add("p", (numbers // 2).astype(str)),
        numbers % 80,
        numbers % 30 / 7,
        ["a", "A "] * 50,
    ):
        assert not is_categorical(list(map(str, cells)))


def test_the_learning_curve_rises_only_while_labels_are_scarce():
    counts, scarce = np.transpose(compute_learning_curve(simulate(0, 0, 2, agreement=1, width=200)[0]))
    _, saturated = np.transpose(compute_learning_curve(simulate(0, 0, 9, agreement=1, width=6)[0]))
    assert counts.tolist() == [33, 67, 133, 267]
    assert scarce[-1] > scarce[0] + 0.1
    assert saturated.min() > 0.99


def test_a_few_groups_give_no_learning_curve():
    assert compute_learning_curve(simulate(0, group_size=140)[0]) == []
