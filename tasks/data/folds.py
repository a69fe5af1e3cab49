"""Stratified folds that keep groups and identical images together."""

import warnings
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from tasks.data.dataset import Dataset
from tasks.runtime.errors import InputError
from tasks.runtime.text import format_count, get_natural_sort_key

type Indices = NDArray[np.int64]


def assign_folds(dataset: Dataset, fold_count: int, seed: int) -> Indices:
    """Return the 0-based fold of each sample, with shape (samples,). No fold is empty.

    The fold column of a sheet takes precedence over `fold_count`.
    """
    if dataset.folds:
        fold_by_name = {
            name: fold for fold, name in enumerate(sorted(set(dataset.folds), key=get_natural_sort_key))
        }
        return np.array([fold_by_name[name] for name in dataset.folds])
    if fold_count < 2:
        raise InputError(f"--folds is {fold_count}; it must be at least 2.")

    order = _sort_by_digest(dataset)
    labels = encode_values([dataset.labels[index] for index in order])
    units = find_units(dataset)[order]
    if (unit_count := int(units.max()) + 1) < fold_count:
        raise InputError(
            f"{fold_count} folds need {fold_count} independent units, but the data has "
            f"{format_count(unit_count, 'group' if dataset.groups else 'distinct sample')}. "
            "Lower --folds or add data."
        )
    sample_folds = np.empty(len(order), np.int64)
    sample_folds[order] = _assign_unit_folds(
        labels, units, fold_count, seed % 2**32, is_grouped=bool(dataset.groups)
    )[units]
    return sample_folds


def encode_values(values: Sequence[Hashable]) -> Indices:
    """Return an integer code for each value, in order of first occurrence."""
    codes: dict[Hashable, int] = {}
    return np.array([codes.setdefault(value, len(codes)) for value in values])


def find_units(dataset: Dataset) -> Indices:
    """Return a unit index for each sample. A unit is a group, joined with those that share an image.

    A sheet's folds may keep any related samples together, so each of them is one unit.
    """
    order = _sort_by_digest(dataset)
    columns = filter(None, (dataset.digests, dataset.groups, dataset.folds))
    units = np.empty(len(order), np.int64)
    units[order] = merge_partitions(*([column[index] for index in order] for column in columns))
    return units


def merge_partitions(*partitions: Sequence[Hashable]) -> Indices:
    """Return set indices, in order of first occurrence. Samples that share any value share a set."""
    sample_count = len(partitions[0])
    value_nodes = np.concatenate(
        [encode_values(values) + number * sample_count for number, values in enumerate(partitions, 1)]
    )
    sample_nodes = np.tile(np.arange(sample_count), len(partitions))
    node_count = (len(partitions) + 1) * sample_count
    graph = coo_array(
        (np.ones(len(value_nodes)), (sample_nodes, value_nodes)), shape=(node_count, node_count)
    )
    return encode_values(connected_components(graph, directed=False)[1][:sample_count].tolist())


def _sort_by_digest(dataset: Dataset) -> list[int]:
    """Return an order of the samples that does not depend on their names."""
    return sorted(
        range(len(dataset.ids)), key=lambda index: (dataset.digests[index], dataset.labels[index] or "")
    )


def _assign_unit_folds(
    labels: Indices, units: Indices, fold_count: int, seed: int, *, is_grouped: bool
) -> Indices:
    """Return the fold of each unit, with shape (units,)."""
    # Imported here because it takes over a second, and only a new run needs it.
    from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, StratifiedKFold

    if not is_grouped:
        # One row for each distinct image: the grouped splitter takes seconds for thousands of units.
        units, first_indices = np.unique(units, return_index=True)
        labels = labels[first_indices]
    if np.bincount(labels).max() < fold_count:
        splitter_class = GroupKFold
    else:
        splitter_class = StratifiedGroupKFold if is_grouped else StratifiedKFold
    unit_folds = np.empty(units.max() + 1, np.int64)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class|The groups parameter is ignored")
        splits = splitter_class(fold_count, shuffle=True, random_state=seed).split(labels, labels, units)
        for fold, (_, validation_indices) in enumerate(splits):
            unit_folds[units[validation_indices]] = fold

    # Stratification can leave a fold empty. Move one unit to it from the largest fold.
    for empty_fold in np.setdiff1d(np.arange(fold_count), unit_folds):
        unit_folds[np.flatnonzero(unit_folds == np.bincount(unit_folds).argmax())[0]] = empty_fold
    return unit_folds
