"""Cross-validated ridge regression on cached features, at a cost that does not grow with their width."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from ensemble.arrays import Floats, Ints, Mask
from ensemble.scoring.calibration import fit_temperatures
from ensemble.scoring.fusion import scale_logits

type Splits = Sequence[tuple[Mask, Mask]]  # The training rows and the evaluation rows of each fit.

_MAX_FEATURE_COUNT = 512
_PENALTY = 0.2  # That of the head `kernel_linear`.


def select_features(features: Floats) -> Floats:
    """Return evenly spaced columns of `features`: (samples, features)."""
    width = features.shape[1]
    columns: Ints = np.linspace(0, width - 1, min(width, _MAX_FEATURE_COUNT)).astype(int)
    return features[:, columns]


def standardize_features(features: Floats) -> Floats:
    """Return centred float32 features whose rows have a mean squared norm near 1."""
    inputs: Floats = np.subtract(features, features.mean(axis=0, dtype=float), dtype=np.float32)
    deviations = inputs.std(axis=0)
    inputs /= (deviations + 0.1 * np.median(deviations) + 1e-6) * inputs.shape[1] ** 0.5
    return inputs


def predict_ridge(features: Floats, targets: Floats, splits: Splits, labels: Ints | None = None) -> Floats:
    """Return the predictions of `targets` (samples, outputs) on the evaluation rows, and 0 on any others.

    With `labels`, every class has the same weight in each fit.
    """
    labels = np.zeros(len(targets), int) if labels is None else labels
    predictions = np.zeros(targets.shape)
    for is_training, is_evaluation in splits:
        weights = 1 / np.bincount(labels[is_training])[labels[is_training]]
        roots = np.sqrt(weights / weights.mean(), dtype=np.float32)[:, None]
        inputs = np.hstack([features[is_training] * roots, roots])  # The last column is the intercept.
        gram = (inputs.T @ inputs).astype(float) + _PENALTY * np.eye(inputs.shape[1])
        moments = inputs.T @ (targets[is_training] * roots).astype(np.float32)
        coefficients = cho_solve(cho_factor(gram), moments).astype(np.float32)
        predictions[is_evaluation] = features[is_evaluation] @ coefficients[:-1] + coefficients[-1]
    return predictions


def list_fold_splits(folds: Ints) -> Splits:
    return [(folds != fold, folds == fold) for fold in np.unique(folds)]


@dataclass(frozen=True)
class Probe:
    """A linear classifier of the labels. The arrays have one row for each sample."""

    features: Floats  # From `standardize_features`.
    labels: Ints
    folds: Ints
    groups: Ints  # Each sample is its own group if the data has none.
    class_count: int
    score_probabilities: Callable[[Floats, Ints], float]

    def compute_score(self, splits: Splits) -> float:
        """Return the score of the pooled predictions. No sample may be evaluated twice."""
        targets = (self.labels[:, None] == np.arange(self.class_count)).astype(np.float32)
        is_evaluated = np.any([is_evaluation for _, is_evaluation in splits], axis=0)
        logits = predict_ridge(self.features, targets, splits, self.labels)[is_evaluated]
        labels = self.labels[is_evaluated]
        [temperature] = fit_temperatures(logits.T[None], labels)
        return self.score_probabilities(scale_logits(logits, temperature), labels)
