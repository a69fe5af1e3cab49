from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

from ensemble.config import Selection, order_classes
from ensemble.report.console import compute_chance_score, list_warnings
from ensemble.scoring.fusion import fuse_logits
from ensemble.selection.build import build_ensemble
from tasks.runtime.errors import InputError
from tests.pools import Population, make_pool

POPULATION = Population(member_count=5, class_count=3)


def predict_probabilities(ensemble, pool):
    logits = pool.get_member_logits(member.name for member in ensemble.members)
    return fuse_logits(ensemble.members, logits, ensemble.calibration)


def test_kappa_uses_the_given_order_of_the_classes():
    pool = replace(POPULATION.draw_pool(200), classes=("low", "medium", "high"))
    ensemble = build_ensemble(pool, Selection(metric="kappa", order=pool.classes))
    predicted = predict_probabilities(ensemble, pool).argmax(axis=1)
    assert ensemble.selection_score == pytest.approx(
        cohen_kappa_score(pool.labels, predicted, weights="quadratic")
    )
    with pytest.raises(InputError, match="--order A,B,C"):
        build_ensemble(pool, Selection(metric="kappa"))


@pytest.mark.parametrize("classes", [["-2", "-1", "0.25", "0.5", "10"], ["grade-2", "grade-10", "x11"]])
def test_numbers_in_the_names_give_the_order(classes):
    assert order_classes(classes[::-1], ()) == classes


@pytest.mark.parametrize("target", ["sensitivity", "specificity"])
def test_the_estimate_and_the_rates_are_those_of_the_thresholded_predictor(target):
    selection = Selection(metric="accuracy", positive="c1", **{target: 0.98})
    ensemble = build_ensemble(POPULATION.draw_pool(1500), selection)
    new = POPULATION.draw_pool(20000, seed=1)
    probabilities = predict_probabilities(ensemble, new)
    is_predicted = probabilities[:, 1] >= ensemble.threshold
    rates = {
        "sensitivity": is_predicted[new.labels == 1].mean(),
        "specificity": 1 - is_predicted[new.labels != 1].mean(),
    }
    assert rates[target] == pytest.approx(0.98, abs=0.02)
    assert all(estimate.low < rates[name] < estimate.high for name, estimate in ensemble.rates)
    accuracy = np.mean(np.where(is_predicted, 1, 2 * probabilities[:, ::2].argmax(axis=1)) == new.labels)
    assert ensemble.estimate.low < accuracy < ensemble.estimate.high


def test_chance_with_a_threshold_is_the_score_of_the_shuffled_predictions():
    pool = POPULATION.draw_pool(200)
    ensemble = build_ensemble(pool, Selection(metric="accuracy", positive="c2", sensitivity=1))
    probabilities = predict_probabilities(ensemble, pool)
    predicted = np.where(probabilities[:, 2] >= ensemble.threshold, 2, probabilities[:, :2].argmax(axis=1))
    assert compute_chance_score(ensemble, pool) == pytest.approx(np.mean(predicted == pool.labels[:, None]))


def test_too_few_positives_for_the_target_are_reported():
    pool = POPULATION.draw_pool(49, class_sizes=(20, 20, 9))
    ensemble = build_ensemble(pool, Selection(positive="c2", sensitivity=0.95))
    assert "only 9 positive samples, so expect a sensitivity of about 0.900" in " ".join(
        list_warnings(ensemble, pool)
    )


def test_units_are_selected_and_scored_on_their_mean_logits():
    units = POPULATION.draw_pool(60)
    rng = np.random.default_rng(0)
    rows = np.arange(60).repeat(2)
    # Whole numbers, so that the means are exact.
    units = replace(units, logits=(4 * units.logits).round() + 100)
    offsets = rng.integers(-20, 20, units.logits.shape).repeat(2, axis=1) * np.tile([1, -1], 60)[:, None]
    pool = make_pool(units.logits[:, rows] + offsets, units.labels[rows], units.folds[rows])
    pool = replace(pool, columns={"slide": list(map(str, rows))})
    expected = build_ensemble(units, Selection()).model_copy(update={"unit": "slide"})
    assert build_ensemble(pool, Selection(unit="slide")) == expected
    with pytest.raises(InputError, match="needs one fold for each unit"):
        build_ensemble(replace(pool, folds=np.arange(120) % 2), Selection(unit="slide"))
