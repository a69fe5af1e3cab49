"""Columns of the sheet that predict the label, and that the images reveal beyond their label."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import stdtrit

from ensemble.arrays import Floats, Ints
from ensemble.artifacts.guidance import Confounder
from ensemble.guidance.probe import Probe, list_fold_splits, predict_ridge
from tasks.data.covariates import Columns, normalize_cell, parse_number

MAX_SAMPLE_COUNT = 3000
_MAX_VALUE_COUNT = 200
# More distinct integers, or more numbers with decimals, are measurements.
_MAX_CODE_COUNT = 50
_MAX_DECIMAL_COUNT = 10
_MIN_SAMPLES_PER_VALUE = 5  # On average.
_MIN_CORRELATION = 0.15
_MAX_P_VALUE = 2e-4  # Nominal: out-of-fold predictions are correlated, so the true rate is near 0.005.
_UNSEEN_PART_COUNT = 5
# With fewer samples outside the main value of their class, a column cannot be told apart from the label.
_MIN_EXCEPTION_COUNT = 20
_MIN_EXCEPTION_FRACTION = 0.05


def is_categorical(cells: Sequence[str]) -> bool:
    """Return whether a column has few values, which recur."""
    values = set(map(normalize_cell, cells))
    if not 2 <= len(values) <= min(_MAX_VALUE_COUNT, len(cells) / _MIN_SAMPLES_PER_VALUE):
        return False
    numbers = [number for value in values if (number := parse_number(value)) is not None]
    return len(numbers) <= (_MAX_CODE_COUNT if all(map(float.is_integer, numbers)) else _MAX_DECIMAL_COUNT)


def predicts_label(values: Ints, labels: Ints, folds: Ints, groups: Ints) -> bool:
    """Return whether the class frequencies of each value carry over to the other folds."""
    if not np.ptp(values):  # The predictions would be rounding errors, which can correlate.
        return False
    targets = _encode_one_hot(labels)
    predictions = np.zeros_like(targets)
    for is_training, is_evaluation in list_fold_splits(folds):
        counts = np.zeros((values.max() + 1, targets.shape[1]))
        np.add.at(counts, (values[is_training], labels[is_training]), 1)
        totals = counts.sum(axis=1, keepdims=True)
        excesses = (counts - totals * targets[is_training].mean(axis=0)) / (totals + 1)
        predictions[is_evaluation] = excesses[values[is_evaluation]]
    # As in Cramér's V: a column with fewer values than classes can explain only part of the variance.
    max_correlation = min(int(values.max()) / max(int(labels.max()), 1), 1) ** 0.5
    return _is_correlated(predictions, targets - targets.mean(axis=0), groups, max_correlation)


def find_confounders(probe: Probe, columns: Columns, sign: int = 1) -> list[Confounder]:
    """Return the confounders, largest drop first. `sign` is that of the probe's metric.

    A run sorts its samples by pixel digest, so its first rows are a random subset.
    """
    rows = slice(MAX_SAMPLE_COUNT)
    probe = replace(
        probe, **{name: getattr(probe, name)[rows] for name in ("features", "labels", "folds", "groups")}
    )
    splits = list_fold_splits(probe.folds)
    confounders = []
    for header, cells in columns.items():
        values = encode_cells(cells[rows])
        if not (is_categorical(cells) and predicts_label(values, probe.labels, probe.folds, probe.groups)):
            continue
        # Features reveal any correlate of the label, so both sides have their class means removed.
        targets = _subtract_class_means(_encode_one_hot(values), probe.labels)
        predictions = predict_ridge(_subtract_class_means(probe.features, probe.labels), targets, splits)
        if _is_correlated(predictions, targets, probe.groups):
            unseen_score = _score_unseen_values(probe, values)
            control_score = _score_unseen_values(probe, _shuffle_within_classes(probe, values))
            confounders.append(
                Confounder(column=header, unseen_score=unseen_score, control_score=control_score)
            )
        elif is_determined(values, by=probe.labels):
            confounders.append(Confounder(column=header))
    return sorted(confounders, key=lambda confounder: -sign * confounder.drop)


def _shuffle_within_classes(probe: Probe, values: Ints) -> Ints:
    """Return `values`, shuffled among groups of one class. A group is represented by its first sample."""
    _, first_rows, groups = np.unique(probe.groups, return_index=True, return_inverse=True)
    labels = probe.labels[first_rows]
    shuffled = np.empty(len(labels), int)
    random_order = np.lexsort([np.random.default_rng(0).random(len(labels)), labels])
    shuffled[labels.argsort(kind="stable")] = values[first_rows][random_order]
    return shuffled[groups]


def encode_cells(cells: Sequence[str]) -> Ints:
    """Return the index of each normalized cell among the distinct ones."""
    return np.unique(list(map(normalize_cell, cells)), return_inverse=True)[1]


def is_determined(values: Ints, by: Ints) -> bool:
    """Return whether `values` is a function of `by`, with few exceptions."""
    main_counts = [np.bincount(values[by == code]).max() for code in np.unique(by)]
    return bool(len(by) - sum(main_counts) < min(_MIN_EXCEPTION_COUNT, _MIN_EXCEPTION_FRACTION * len(by)))


def _score_unseen_values(probe: Probe, values: Ints) -> float | None:
    """Return the score with folds by value, in which no evaluated sample's group is trained on."""
    values = np.unique(values, return_inverse=True)[1]
    # Values are assigned round-robin in order of their main class, which stratifies the parts.
    main_classes = [Counter(probe.labels[values == value]).most_common(1)[0] for value in np.unique(values)]
    order = sorted(range(len(main_classes)), key=main_classes.__getitem__)
    parts = np.argsort(order)[values] % _UNSEEN_PART_COUNT
    splits = [
        (~np.isin(probe.groups, probe.groups[is_evaluation]), is_evaluation)
        for _, is_evaluation in list_fold_splits(parts)
    ]
    return probe.compute_score(splits) if all(is_training.any() for is_training, _ in splits) else None


def _is_correlated(predictions: Floats, targets: Floats, groups: Ints, max_correlation: float = 1) -> bool:
    """Return whether the correlation is material, and beyond noise in a t-test over the groups."""
    products = np.vecdot(predictions, targets)
    if products.sum() <= _MIN_CORRELATION * max_correlation * np.linalg.norm(predictions) * np.linalg.norm(
        targets
    ):
        return False
    sums = np.bincount(np.unique(groups, return_inverse=True)[1], products - products.mean())
    threshold = stdtrit(len(sums) - 1, 1 - _MAX_P_VALUE)
    return bool(products.sum() > threshold * np.linalg.norm(sums))


def _encode_one_hot(codes: Ints) -> Floats:
    one_hot: Floats = (codes[:, None] == np.arange(codes.max() + 1)).astype(np.float32)
    return one_hot


def _subtract_class_means(values: Floats, labels: Ints) -> Floats:
    residuals = values.copy()
    for label in np.unique(labels):
        residuals[labels == label] -= values[labels == label].mean(axis=0)
    return residuals
