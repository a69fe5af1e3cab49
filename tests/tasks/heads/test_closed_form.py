import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.linear_model import RidgeCV

from tasks.heads import compute_head_logits
from tasks.heads.closed_form import count_head_votes, fit_head, ridge, solve_least_squares


def create_features_and_labels(sample_count, feature_count, class_count, rank=None):
    rng = np.random.default_rng(0)
    labels = rng.integers(class_count, size=sample_count)
    signal = rng.normal(size=(sample_count, rank or feature_count)) + labels[:, None]
    features = signal @ rng.normal(size=(rank, feature_count)) if rank else signal
    return torch.tensor(features, dtype=torch.float32)[:, None, None], torch.from_numpy(labels)


@pytest.mark.parametrize("head", ["elm", "rvfl", "snn"])
@pytest.mark.parametrize(
    ("sample_count", "feature_count", "class_count"), [(900, 128, 2), (120, 128, 5), (700, 16, 3)]
)
def test_each_randomized_head_equals_a_float64_pseudo_inverse(head, sample_count, feature_count, class_count):
    features, labels = create_features_and_labels(sample_count + 50, feature_count, class_count)
    torch.manual_seed(0)
    parameters = fit_head(head, features[:sample_count], labels[:sample_count], torch.ones(class_count))

    arrays = {name: value.numpy() for name, value in parameters.items()}
    inputs = (features[:, 0, 0].double().numpy() - arrays["mean"]) / arrays["scale"]
    hidden = expit(inputs @ arrays["hidden_weight"] + arrays["hidden_bias"])
    assert hidden.shape[1] == 400
    extra_columns = {"elm": [], "rvfl": [inputs], "snn": [np.ones((len(inputs), 1))]}[head]
    design = np.hstack([hidden, *extra_columns])
    expected = (
        design[sample_count:]
        @ np.linalg.pinv(design[:sample_count])
        @ np.eye(class_count)[labels[:sample_count]]
    )
    assert compute_head_logits(
        head, None, {head: parameters}, features[sample_count:]
    ).numpy() == pytest.approx(expected, abs=1e-4)


def test_least_squares_is_accurate_where_the_normal_equations_fail():
    rng = np.random.default_rng(0)
    left_vectors = np.linalg.qr(rng.normal(size=(200, 30)))[0]
    right_vectors = np.linalg.qr(rng.normal(size=(30, 30)))[0]
    design = left_vectors * np.logspace(0, -10, 30) @ right_vectors
    expected = rng.normal(size=(30, 2))
    solution = solve_least_squares(torch.from_numpy(design), torch.from_numpy(design @ expected)).numpy()
    assert solution == pytest.approx(expected, abs=1e-4)
    assert abs(np.linalg.solve(design.T @ design, design.T @ design @ expected) - expected).max() > 0.1


@pytest.mark.parametrize("head", ["elm", "rvfl", "snn", "ridge"])
def test_heads_stay_accurate_on_features_of_low_rank(head):
    features, labels = create_features_and_labels(2500, 128, 2, rank=2)
    features += 3 * labels[:, None, None, None]
    torch.manual_seed(0)
    parameters = {head: fit_head(head, features[:2000], labels[:2000], torch.ones(2))}
    assert (
        compute_head_logits(head, None, parameters, features[2000:]).argmax(1) == labels[2000:]
    ).float().mean() > 0.98


@pytest.mark.parametrize(("sample_count", "feature_count"), [(200, 30), (40, 100)])
def test_ridge_equals_scikit_learn_ridge_cv(sample_count, feature_count):
    features, labels = create_features_and_labels(sample_count, feature_count, 3)
    design = features[:, 0, 0].double()
    targets = torch.eye(3).double()[labels]
    reference = RidgeCV(sample_count * np.logspace(-4, 2, 19), fit_intercept=False).fit(design, targets)
    assert ridge(design, targets).numpy() == pytest.approx(reference.coef_.T, abs=1e-8)


def test_the_majority_wins_and_summed_outputs_break_a_three_way_tie():
    outvoted = [[0.51, 0.49, 0, 0], [0.51, 0.49, 0, 0], [0, 9, 0, 0]]
    tied = [[0.6, 0, 0, 0.5], [0, 0.7, 0, 0.5], [0, 0, 0.6, 0.5]]
    assert count_head_votes(torch.tensor([outvoted, tied]).transpose(0, 1)).argmax(1).tolist() == [0, 1]
