"""A linear probe's score against the number of labelled samples."""

import math

import numpy as np

from ensemble.guidance.probe import Probe, list_fold_splits

_DIVISORS = 8, 4, 2, 1
_MIN_SAMPLE_COUNT = 100
_EVALUATED_SAMPLE_COUNT = 6000  # Further folds would add time, and little precision.
_AVERAGED_SAMPLE_COUNT = 4000  # Smaller data is noisier, so its scores are averaged over disjoint subsets.


def compute_learning_curve(probe: Probe) -> list[tuple[int, float]]:
    """Return the mean training size and the out-of-fold score, for up to three halvings of the groups.

    It is empty if the data is too small for three points.
    """
    groups = np.unique(probe.groups, return_inverse=True)[1]
    # Groups are numbered fold by fold, so that every residue has groups of each fold.
    group_folds = np.zeros(groups.max() + 1, int)
    group_folds[groups] = probe.folds
    order = np.lexsort([np.random.default_rng(0).permutation(len(group_folds)), group_folds])
    ranks = order.argsort()[groups]
    splits = list_fold_splits(probe.folds)
    splits = splits[: math.ceil(len(splits) * _EVALUATED_SAMPLE_COUNT / len(groups))]
    training_size = np.mean([is_training.sum() for is_training, _ in splits])
    curve = []
    for divisor in _DIVISORS:
        subset_count = divisor if len(groups) < _AVERAGED_SAMPLE_COUNT else 1
        subsets = [
            [
                (is_training & (ranks % divisor == residue), is_evaluation)
                for is_training, is_evaluation in splits
            ]
            for residue in range(min(subset_count, 4))
        ]
        has_rows = all(is_training.any() for subset in subsets for is_training, _ in subset)
        if has_rows and training_size >= divisor * probe.class_count:
            curve.append(
                (round(training_size / divisor), float(np.mean(list(map(probe.compute_score, subsets)))))
            )
    return curve if len(curve) > 2 and len(groups) >= _MIN_SAMPLE_COUNT else []
