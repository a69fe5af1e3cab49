"""Extremely randomized trees (Geurts, Ernst and Wehenkel, 2006), stored and applied as tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from tasks.heads.base import (
    Fit,
    FitProblem,
    FitResult,
    HeadFamily,
    HeadParameters,
    ParameterGroups,
    flatten_features,
)
from tasks.models.network import Network

TREE_COUNT = 200
_MIN_LEAF_SIZE = 2
_MAX_DEPTH = 32
_MAX_SAMPLES_PER_TREE = 4096  # Each tree draws its own, which bounds the time and the stored size.
_PROBABILITY_FLOOR = 0.01
_SECONDS_PER_VALUE = 3e-8  # For each sample, level and candidate feature of a tree.


class ExtraTrees(HeadFamily):
    def fit(self, names: Sequence[str], problem: FitProblem) -> list[FitResult]:
        from sklearn.tree import ExtraTreeClassifier  # Slow to import, and prediction does not need it.

        features = flatten_features(problem.features).float().numpy()
        labels = problem.labels.numpy()
        folds = problem.folds.numpy()

        def fit_once(fit: Fit) -> FitResult:
            rng = np.random.default_rng(fit.seed)
            training_rows = np.flatnonzero(folds != fit.fold)
            models = []
            for _ in range(TREE_COUNT):
                rows = rng.permutation(training_rows)[:_MAX_SAMPLES_PER_TREE]
                weights = np.zeros(len(labels))  # A tree ignores rows of weight 0, so no feature is copied.
                weights[rows] = fit.class_weights.numpy()[labels[rows]]
                model = ExtraTreeClassifier(
                    max_depth=_MAX_DEPTH,
                    min_samples_leaf=_MIN_LEAF_SIZE,
                    random_state=int(rng.integers(2**32)),
                )
                models.append(model.fit(features, labels, weights, check_input=False))
                problem.heartbeat.record()
            return FitResult(dict.fromkeys(names, convert_trees(models, len(fit.class_weights))), {})

        return problem.map_items(fit_once, problem.fits)

    def predict(self, name: str, network: Network, parameters: ParameterGroups, features: Tensor) -> Tensor:
        probabilities = compute_tree_probabilities(parameters[name], flatten_features(features.cpu()))
        return (probabilities + _PROBABILITY_FLOOR).log()

    def estimate_seconds(
        self, names: Sequence[str], sample_count: int, feature_count: int, fold_count: int
    ) -> float:
        row_count = min(sample_count, _MAX_SAMPLES_PER_TREE)
        value_count = row_count * math.log2(row_count + 1) * math.sqrt(feature_count)
        return (fold_count + 1) * TREE_COUNT * (2e-3 + _SECONDS_PER_VALUE * value_count)


def convert_trees(models: Sequence[Any], class_count: int) -> HeadParameters:
    """Return the nodes of scikit-learn's fitted trees as one table, in which a leaf is its own child."""
    trees = [model.tree_ for model in models]
    roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
    children = []
    for root, tree in zip(roots, trees, strict=True):
        pairs = np.stack([tree.children_left, tree.children_right], 1)
        children.append(root + np.where(pairs < 0, np.arange(tree.node_count)[:, None], pairs))
    columns = np.concatenate([tree.feature for tree in trees])  # Negative in a leaf.
    probabilities = np.zeros((len(columns), class_count), np.float16)
    probabilities[:, models[0].classes_] = np.concatenate(
        [tree.value[:, 0] for tree in trees], dtype=np.float16
    )
    arrays = {
        "roots": roots,
        "levels": np.arange(max(tree.max_depth for tree in trees)),  # A tracer can read only its length.
        "children": np.concatenate(children).astype(np.int32),
        "columns": columns.clip(min=0).astype(np.int32),
        "thresholds": np.concatenate([tree.threshold for tree in trees]).astype(np.float32),
        "probabilities": probabilities,
    }
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def compute_tree_probabilities(trees: HeadParameters, features: Tensor) -> Tensor:
    """Return the mean of the leaves (samples, classes) that `features` (samples, features) reach."""
    nodes = trees["roots"].repeat(features.shape[0], 1)
    children = trees["children"].flatten()
    for _ in range(len(trees["levels"])):
        is_right = features.gather(1, trees["columns"][nodes].long()) > trees["thresholds"][nodes]
        nodes = children[2 * nodes + is_right.long()].long()
    return embedding(nodes, trees["probabilities"]).float().mean(1)
