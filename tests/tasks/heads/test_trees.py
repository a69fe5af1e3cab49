from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.ensemble import ExtraTreesClassifier

from tasks.heads import compute_head_logits, fit_heads, trees
from tasks.heads.base import Fit, FitProblem
from tasks.recipe import Recipe


@pytest.fixture(autouse=True)
def use_few_trees(monkeypatch):
    monkeypatch.setattr(trees, "TREE_COUNT", 20)


def create_checkerboard(sample_count):
    features = torch.randn(sample_count, 1, 1, 4, generator=torch.Generator().manual_seed(0))
    return features, (features[:, 0, 0, 0] * features[:, 0, 0, 1] > 0).long()


def test_stored_trees_give_the_probabilities_of_scikit_learn():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(300, 6)).astype(np.float32)
    forest = ExtraTreesClassifier(10, min_samples_leaf=2, random_state=0)
    forest.fit(features[:200], rng.integers(3, size=200))
    for model in forest.estimators_:
        model.classes_ = np.array([0, 1, 3])  # The training folds lack class 2.
    actual = trees.compute_tree_probabilities(
        trees.convert_trees(forest.estimators_, 4), torch.tensor(features[200:])
    )
    assert actual.numpy() == pytest.approx(
        np.insert(forest.predict_proba(features[200:]), 2, 0, axis=1), abs=1e-3
    )


def test_trees_on_subsamples_learn_a_checkerboard(monkeypatch):
    monkeypatch.setattr(trees, "_MAX_SAMPLES_PER_TREE", 400)
    features, labels = create_checkerboard(1200)
    network = SimpleNamespace(recipe=Recipe(heads=("extra_trees",)), feature_blocks=[])
    parameters = fit_heads(network, features[:1000], labels[:1000], torch.ones(3), seed=0)
    logits = compute_head_logits("extra_trees", network, parameters, features[1000:])
    assert logits.isfinite().all()
    assert (logits.argmax(1) == labels[1000:]).float().mean() > 0.9


def test_trees_learn_nothing_from_the_held_out_fold():
    features, labels = create_checkerboard(100)
    folds = torch.arange(100) % 2

    def fit_trees(features, labels):
        problem = FitProblem(features, [], labels, torch.ones(3), folds, [Fit(1, torch.ones(3), seed=0)])
        return trees.ExtraTrees().fit(["extra_trees"], problem)[0].parameters["extra_trees"]

    changed = (
        torch.where(folds[:, None, None, None] == 1, 9 * features, features),
        torch.where(folds == 1, 2, labels),
    )
    torch.testing.assert_close(fit_trees(*changed), fit_trees(features, labels), rtol=0, atol=0)
