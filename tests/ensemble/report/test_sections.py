from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import f1_score, log_loss

from ensemble.artifacts.member_names import parse_member_name
from ensemble.config import Selection
from ensemble.report.curves import (
    compute_best_score_curve,
    compute_size_curve,
    compute_time_curve,
    score_members,
    subsample_pool,
)
from ensemble.report.label_errors import find_label_errors
from ensemble.report.matrices import build_confusion_matrix, truncate_label
from ensemble.report.run_metadata import read_completion_times
from ensemble.selection.build import build_ensemble
from ensemble.uncertainty.reliability import compute_deferral, compute_reliability
from tasks.recipe import Candidate, Recipe
from tests.pools import Population, make_pool

POOL = Population(member_count=6, class_count=3).draw_pool(200)
ENSEMBLE = build_ensemble(POOL, Selection())
MEMBER_SCORES = [f1_score(POOL.labels, logits.argmax(1), average="macro") for logits in POOL.logits]


def test_member_scores_agree_with_scikit_learn():
    assert score_members(POOL, ENSEMBLE) == pytest.approx(MEMBER_SCORES)


def test_the_size_curve_adds_members_by_weight_and_ends_at_the_selection_score():
    weighted_probabilities = [
        member.weight * softmax(POOL.get_member_logits([member.name])[0] / member.temperature, 1)
        for member in ENSEMBLE.members
    ]
    expected = [
        f1_score(POOL.labels, total.argmax(1), average="macro")
        for total in np.cumsum(weighted_probabilities, 0)
    ]
    sizes, scores = compute_size_curve(POOL, ENSEMBLE)
    assert list(sizes) == list(range(1, len(weighted_probabilities) + 1))
    assert scores == pytest.approx(expected)
    assert scores[-1] == pytest.approx(ENSEMBLE.selection_score)


def test_the_time_curve_uses_only_members_that_were_finished():
    first = np.argmin(MEMBER_SCORES)
    seconds = np.where(np.arange(6) == first, 5.0, 40.0)
    times, scores = compute_time_curve(POOL, ENSEMBLE, seconds)
    assert list(times) == [5, 40]
    assert scores == pytest.approx([min(MEMBER_SCORES), ENSEMBLE.selection_score])


def test_log_loss_is_taken_after_calibration_and_its_best_is_the_lowest():
    ensemble = build_ensemble(POOL, Selection(metric="log_loss"))
    minimum_losses = [
        min(
            log_loss(POOL.labels, softmax(logits.astype(float) * scale, 1))
            for scale in np.geomspace(0.1, 4, 25)
        )
        for logits in POOL.logits[:2]
    ]
    assert score_members(POOL, ensemble)[:2] == pytest.approx(minimum_losses, abs=0.005)
    assert compute_size_curve(POOL, ensemble)[1][-1] == pytest.approx(ensemble.selection_score, abs=1e-3)
    best = compute_best_score_curve(
        ensemble, np.array([0.2, 0.5, 0.7]), np.array([9, 1, 4]), np.array([1, 4, 9])
    )
    assert list(best) == [0.5, 0.5, 0.2]


def test_subsampling_preserves_class_frequencies():
    labels = (np.arange(30_000) % 10 == 0).astype(int)
    subsample = subsample_pool(make_pool(np.zeros((200, 30_000, 2), np.float32), labels))
    assert list(np.bincount(subsample.labels)) == [9000, 1000]
    assert subsample_pool(POOL) is POOL


def test_calibration_error_weights_bins_by_sample_count():
    bins = compute_reliability(
        np.array([0.52, 0.58, 0.9, 0.95, 1.0, 0.95]), np.array([1, 0, 1, 1, 1, 0], bool)
    )
    assert list(bins.samples) == [2, 4]
    assert bins.error == pytest.approx((2 * 0.05 + 4 * 0.2) / 6)


def test_a_sample_at_the_threshold_is_not_deferred():
    confidence = np.array([0.9, 0.5, 0.8, 0.8])
    is_correct = np.array([1, 0, 0, 1], bool)
    curve = compute_deferral(confidence, is_correct, np.array([0, 0.8, 0.85, 0.99]))
    assert list(curve.deferred_fraction) == [0, 0.25, 0.75]
    assert curve.accuracy == pytest.approx([0.5, 2 / 3, 1])


def test_label_errors_are_thresholded_and_sorted_by_confidence():
    pool = make_pool(np.zeros((1, 4, 2)), np.array([0, 0, 1, 1]))
    label_errors = find_label_errors(pool, np.array([[0.15, 0.85], [0.3, 0.7], [0.99, 0.01], [0.0, 1.0]]))
    assert label_errors == [("s2", "c1", "c0", 0.99, 0.01), ("s0", "c0", "c1", 0.85, 0.15)]


def test_of_many_classes_the_matrix_shows_the_most_confused():
    counts = 5 * np.eye(100, dtype=int)
    counts[98, 71] = 15
    matrix = build_confusion_matrix(counts, list(map(str, range(100))))
    assert len(matrix.rows) == 40
    assert (matrix.rows.index("98"), matrix.rows.index("71"), "15", 0.75) in matrix.cells


def test_long_names_keep_both_ends():
    assert truncate_label("Neogloboquadrina pachyderma left") == "Neogloboqu…derma left"


def test_a_member_name_is_parsed_into_its_candidate_fields(tmp_path):
    candidate = Candidate(
        colorization="hsvpp_shuffled", backbone="vit-b_16.in1k", recipe=Recipe(size=48), seed=12
    )
    expected = candidate.name, "linear", "hsvpp_shuffled", "vit-b_16.in1k", "48"
    assert parse_member_name(candidate.members["linear"]) == expected
    (tmp_path / "times.json").write_text(f'{{"completed_at": {{"{candidate.name}": 3, "later": 8}}}}')
    pool = replace(POOL, members=(candidate.members["linear"], "untimed-ridge"))
    assert read_completion_times(tmp_path, pool.members) == [3, 8]
