from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel

from tasks.heads import KERNEL_HEADS, compute_head_logits, fit_heads, kernel_solver
from tasks.models.pooling import FeatureBlock
from tasks.recipe import Candidate, Recipe
from tasks.runtime.heartbeat import Heartbeat
from tasks.training.fitting import compute_class_weights, fit_frozen_trials
from tasks.training.trial import Split

BLOCKS = [FeatureBlock("depth", 3), FeatureBlock("outlier", 5), FeatureBlock("final", 12)]
BLOCK_COLUMNS = {
    "depth_features": [(0, 3), (8, 20)],
    "final_features": [(8, 20)],
    "outlier_features": [(3, 8)],
    "rank_features": [(0, 3), (8, 20)],
}


@pytest.fixture
def limit_support(monkeypatch):
    def set_limit(count):
        monkeypatch.setattr(kernel_solver, "MAX_SUPPORT_COUNT", count)
        monkeypatch.setattr(kernel_solver, "CHUNK_SIZE", 32)
        monkeypatch.setattr(kernel_solver, "_STRIP_SIZE", 16)
        monkeypatch.setattr(kernel_solver, "_CACHE_BYTES", 4 * 150 * count)

    return set_limit


def create_problem(sample_count=90):
    rng = np.random.default_rng(0)
    labels = rng.choice(3, sample_count, p=[0.6, 0.3, 0.1])
    features = rng.normal(size=(sample_count, 20)) + rng.normal(size=(3, 20))[labels]
    features *= rng.uniform(1, 9, 20)
    return torch.tensor(features, dtype=torch.float32)[:, None, None], torch.tensor(labels)


def create_network(heads, refit=False):
    recipe = Recipe(frozen=True, refit=refit, pooling="depths", heads=tuple(heads), balance=1)
    return SimpleNamespace(recipe=recipe, feature_blocks=BLOCKS)


def fit_and_predict(name, features, labels, class_weights, new_features):
    parameters = fit_heads(create_network([name]), features, labels, class_weights, seed=0)
    return compute_head_logits(name, None, parameters, new_features).numpy()


def fit_trials(heads, features, labels, units=None, refit=False):
    """Return the trials of three folds. A sample's fold is its unit modulo 3."""
    network = create_network(heads, refit)
    candidate = Candidate(colorization="rgb", backbone="resnet18", recipe=network.recipe, seed=0)
    units = np.arange(len(labels)) if units is None else units
    split = Split(labels.numpy(), units % 3, 3, units)
    return fit_frozen_trials(candidate, range(3), split, network, features, 2, Heartbeat())


def read_parameters(weights):
    parameters = {}
    for key, tensor in safetensors.torch.load(weights).items():
        group, name = key.split("/")
        parameters.setdefault(group, {})[name] = tensor
    return parameters


def compute_expected_kernel(name, features, standardized_rows=slice(None)):
    head = KERNEL_HEADS[name]
    blocks = []
    for start, stop in BLOCK_COLUMNS[head.subset]:
        block = features[:, 0, 0, start:stop].double().numpy()
        std = block[standardized_rows].std(0)
        centered = block - block[standardized_rows].mean(0)
        blocks.append(centered / (std + 0.1 * std.mean()) / np.sqrt(stop - start))
    inputs = np.hstack(blocks) / np.sqrt(len(blocks))
    if head.subset == "rank_features":
        levels = np.linspace(0, 1, 17)
        knots = np.quantile(inputs[standardized_rows], levels, axis=0, method="nearest")
        ranks = [np.interp(column, points, levels) for column, points in zip(inputs.T, knots.T, strict=True)]
        inputs = np.transpose(ranks) * np.sqrt(12 / len(ranks))
    return 1 + (rbf_kernel(inputs, gamma=head.gamma) if head.gamma else inputs @ inputs.T)


def predict_with_scikit_learn(name, kernel, labels, class_weights, is_training):
    model = KernelRidge(alpha=KERNEL_HEADS[name].penalty, kernel="precomputed")
    labels = labels[is_training]
    model.fit(kernel[is_training][:, is_training], np.eye(3)[labels], class_weights[labels].numpy())
    return model.predict(kernel[~is_training][:, is_training])


@pytest.mark.parametrize("name", KERNEL_HEADS)
def test_logits_equal_those_of_scikit_learn(name):
    features, labels = create_problem()
    class_weights = torch.tensor([0.5, 1.0, 4.0])
    kernel = compute_expected_kernel(name, features, slice(60))
    expected = predict_with_scikit_learn(name, kernel, labels, class_weights, np.arange(90) < 60)
    actual = fit_and_predict(name, features[:60], labels[:60], class_weights, features[60:])
    assert actual == pytest.approx(expected, abs=2e-3)


def test_folds_that_share_a_kernel_equal_separate_fits():
    features, labels = create_problem()
    for trial in fit_trials(KERNEL_HEADS, features, labels):
        is_training = np.arange(90) % 3 != trial.fold
        class_weights = compute_class_weights(labels[is_training], 3, balance=1)
        for name in KERNEL_HEADS:
            kernel = compute_expected_kernel(name, features)
            expected = predict_with_scikit_learn(name, kernel, labels, class_weights, is_training)
            assert trial.logits[name] == pytest.approx(expected, abs=3e-3)


@pytest.mark.parametrize("name", KERNEL_HEADS)
def test_a_limited_support_minimizes_the_loss_over_all_training_samples(name, limit_support):
    limit_support(60)
    features, labels = create_problem(300)
    kernel = compute_expected_kernel(name, features)
    weights = compute_class_weights(labels, 3, balance=1)[labels].numpy()
    folds = np.arange(300) % 3
    all_support = kernel_solver._select_support(labels, torch.from_numpy(folds)).numpy()
    for trial in fit_trials([name], features, labels):
        is_training = folds != trial.fold
        support = all_support[is_training[all_support]]
        design = kernel[is_training][:, support]
        weighted = design.T * weights[is_training]
        system = weighted @ design + KERNEL_HEADS[name].penalty * kernel[support][:, support]
        coefficients = np.linalg.lstsq(system, weighted @ np.eye(3)[labels[is_training]])[0]
        expected = kernel[~is_training][:, support] @ coefficients
        assert trial.logits[name] == pytest.approx(expected, abs=0.02)
        stored = compute_head_logits(name, None, read_parameters(trial.weights), features[~is_training])
        assert stored.numpy() == pytest.approx(trial.logits[name], abs=1e-3)


@pytest.mark.parametrize("name", KERNEL_HEADS)
def test_the_first_sample_beyond_the_support_limit_barely_changes_the_logits(name, limit_support):
    features, labels = create_problem(300)
    arguments = name, features[:200], labels[:200], torch.ones(3), features[200:]
    exact = fit_and_predict(*arguments)
    limit_support(199)
    assert abs(fit_and_predict(*arguments) - exact).mean() < 0.003


@pytest.mark.parametrize("support_count", [60, 300])
def test_held_out_labels_do_not_affect_a_fold_head(support_count, limit_support):
    limit_support(support_count)
    features, labels = create_problem(300)
    shuffled = labels.clone()
    shuffled[::3] = labels[::3].flip(0)
    first, second = (fit_trials(KERNEL_HEADS, features, values)[0] for values in (labels, shuffled))
    for name in KERNEL_HEADS:
        assert first.logits[name] == pytest.approx(second.logits[name], abs=1e-3)


def test_a_limited_support_includes_every_rare_class(limit_support):
    limit_support(10)
    labels = torch.tensor([0] * 500 + [1, 2, 3] * 2)
    assert labels[kernel_solver._select_support(labels, torch.arange(506) % 2)].bincount().tolist() == [
        4,
        2,
        2,
        2,
    ]


@pytest.mark.parametrize("support_count", [16, 40])
@pytest.mark.parametrize("name", KERNEL_HEADS)
def test_identical_and_constant_features_give_the_class_frequencies(name, support_count, limit_support):
    limit_support(support_count)
    features = torch.ones(40, 1, 1, 20)
    labels = (torch.arange(40) < 10).long()
    logits = fit_and_predict(name, features, labels, torch.ones(2), features[:1])
    assert logits[0] == pytest.approx([0.75, 0.25], abs=0.01)


def test_a_class_that_mirroring_exchanges_survives_both_orientations():
    features, labels = create_problem()
    labels = labels.clamp(max=1)
    left = features[:, 0] * 0.01 + 1
    right = features[:, 0] * 0.01 - 1
    is_left = (labels == 0)[:, None, None]
    both = torch.stack([torch.where(is_left, left, right), torch.where(is_left, right, left)], 1)
    logits = fit_and_predict("kernel_rbf", both[:60], labels[:60], torch.ones(2), both[60:])
    assert logits.argmax(1).tolist() == labels[60:].tolist()


def test_refit_logits_equal_refitting_without_each_unit():
    features, labels = create_problem(40)
    units = np.random.default_rng(0).integers(12, size=40)
    logits = np.empty((40, 3))
    for trial in fit_trials(["kernel_rbf"], features, labels, units, refit=True):
        logits[units % 3 == trial.fold] = trial.refit_logits["kernel_rbf"]
    kernel = compute_expected_kernel("kernel_rbf", features)
    class_weights = compute_class_weights(labels, 3, balance=1)
    for unit in set(units):
        expected = predict_with_scikit_learn("kernel_rbf", kernel, labels, class_weights, units != unit)
        assert logits[units == unit] == pytest.approx(expected, abs=3e-3)


def test_features_that_are_not_finite_raise_an_error():
    features, labels = create_problem()
    features[5] = torch.nan
    with pytest.raises(FloatingPointError, match="NaN"):
        fit_and_predict("kernel_rbf", features, labels, torch.ones(3), features)
