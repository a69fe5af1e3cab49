from dataclasses import replace

import numpy as np
import pytest

from ensemble.artifacts.schema import Estimate, TestScore
from ensemble.config import Selection
from ensemble.pool.pool import Pool
from ensemble.report.console import format_significance, iter_notes, list_warnings, print_summary
from ensemble.selection.build import build_ensemble
from tasks.runtime.messages import log_to_console
from tests.pools import Population

POOL = Population(member_count=3, class_count=3, group_size=4).draw_pool(100)
ENSEMBLE = build_ensemble(POOL, Selection())


def test_the_estimate_is_printed_first_and_the_test_score_is_included(capsys):
    changes = {
        "estimate": Estimate(score=0.8, low=0.7, high=0.9),
        "test": TestScore(score=0.75, accuracy=0.5, samples=40),
    }
    with log_to_console():
        print_summary(ENSEMBLE.model_copy(update=changes), POOL)
    text = capsys.readouterr().out
    assert text.startswith("Macro F1, cross-validated: 0.800 (95% interval 0.700 to 0.900)")
    assert "on 40 test samples: 0.750" in text
    assert all(name in text for name in [*ENSEMBLE.baselines, *(member.name for member in ENSEMBLE.members)])


@pytest.mark.parametrize(
    ("metric", "score", "expected"),
    [
        ("f1_macro", 0.68, "may be chance"),
        ("f1_macro", 0.5, "related samples"),
        ("f1_macro", 0.99, None),
        ("log_loss", 0.92, "may be chance"),
        ("log_loss", 1.2, "related samples"),
        ("log_loss", 0.5, None),
    ],
)
def test_a_test_score_worse_than_the_interval_follows_the_scores(capsys, metric, score, expected):
    changes = {
        "metric": metric,
        "estimate": Estimate(score=0.8, low=0.7, high=0.9),
        "test": TestScore(score=score, accuracy=0.5, samples=40, low=score - 0.05, high=score + 0.05),
    }
    with log_to_console():
        print_summary(ENSEMBLE.model_copy(update=changes), POOL)
    _, _, *warnings = capsys.readouterr().out.partition("\n\n")[0].splitlines()
    assert (expected in warnings[0]) if expected else not any("test score" in line for line in warnings)


def test_a_grouped_pool_with_folds_has_no_warning():
    assert list_warnings(ENSEMBLE, POOL) == []
    assert list(iter_notes(ENSEMBLE, POOL)) == ["Scored on 100 samples in 25 groups, which were kept whole."]
    assert "taken as independent" in next(iter_notes(ENSEMBLE, replace(POOL, groups=None)))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"folds": None}, "no fold column, so a leak cannot be ruled out"),
        ({"labels": np.where(POOL.groups == 0, 2, POOL.labels % 2)}, "Class 'c2' comes from a single group"),
        ({"groups": POOL.folds}, "100 samples were scored by the plain average"),
        ({"groups": POOL.groups // 2}, "groups span folds"),
        ({"groups": 0 * POOL.groups}, "says nothing about other groups"),
    ],
)
def test_each_limitation_of_the_estimate_is_reported(changes, expected):
    assert expected in " ".join(list_warnings(ENSEMBLE, replace(POOL, **changes)))


@pytest.mark.parametrize(
    ("low", "expected"), [(0.01, "is beyond noise"), (-0.01, "within noise"), (-0.05, "trails")]
)
def test_a_lead_is_significant_when_its_interval_excludes_zero(low, expected):
    assert expected in format_significance(Estimate(score=low + 0.01, low=low, high=low + 0.02))


@pytest.mark.parametrize("metric", ["f1_macro", "accuracy", "mcc", "log_loss", "roc_auc"])
@pytest.mark.parametrize("signal", [0, 2])
def test_a_chance_level_score_is_reported(metric, signal):
    labels = np.arange(400) % 4 // 3
    logits = np.random.default_rng(0).normal(signal * np.eye(2)[labels], size=(3, 400, 2)).astype(np.float32)
    pool = Pool(("a", "b", "c"), tuple(map(str, range(400))), ("x", "y"), labels, logits)
    caveats = " ".join(list_warnings(build_ensemble(pool, Selection(metric=metric)), pool))
    assert ("better than guessing" in caveats) == (not signal)
