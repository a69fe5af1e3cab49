"""Groups and folds for data that a run has partly seen before."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tasks.data.dataset import Dataset
from tasks.data.folds import Indices, encode_values, merge_partitions


class StoredSample(NamedTuple):
    sample: str
    label: str
    group: str | None
    fold: int
    pixels: str  # The digest.
    descriptor: bytes


class FoldConflictError(Exception):
    """Related samples would lie in different folds. The message names them."""


def match_samples(dataset: Dataset, stored: Sequence[StoredSample]) -> list[StoredSample | None]:
    """Return the stored sample with the pixels of each sample, if any. Each is matched at most once."""
    unmatched: dict[str, dict[str, StoredSample]] = defaultdict(dict)
    for sample in stored:
        unmatched[sample.pixels][sample.sample] = sample
    matches = [
        unmatched[digest].pop(name, None) for name, digest in zip(dataset.ids, dataset.digests, strict=True)
    ]
    return [
        match or (unmatched[digest].popitem()[1] if unmatched[digest] else None)
        for match, digest in zip(matches, dataset.digests, strict=True)
    ]


def extend_folds(
    dataset: Dataset,
    matches: Sequence[StoredSample | None],
    removed: Sequence[StoredSample],
    copy_sets: Indices,
    fold_count: int,
) -> tuple[list[str] | None, Indices]:
    """Return the groups and the folds. Stored samples keep their folds, and new ones join related samples.

    Fold models may have been trained on `removed` samples, so those still bind their relatives.
    copy_sets: of the dataset's samples, followed by those of `removed`.
    """
    stored = [*matches, *removed]
    sample_count = len(matches)
    ids = [*dataset.ids, *(sample.sample for sample in removed)]
    declared = [*dataset.list_groups(), *[None] * len(removed)]
    stored_groups = [sample and sample.group for sample in stored]
    # A new sample has no stored group, so its declared one links it to stored groups of that name.
    units = merge_partitions(
        [*dataset.digests, *(sample.pixels for sample in removed)],
        [name or row for row, name in enumerate(declared)],
        [name or declared[row] or row for row, name in enumerate(stored_groups)],
    )
    anchors: dict[int, int] = {}  # Unit → its first stored row.
    for row, sample in enumerate(stored):
        first_row = anchors.setdefault(units[row], row) if sample else row
        if sample and (first := stored[first_row]) and first.fold != sample.fold:
            raise FoldConflictError(
                f"with changed groups, {ids[first_row]} and {ids[row]} belong together, "
                f"but are in folds {first.fold} and {sample.fold}"
            )

    joined = _join_near_copies(units, anchors, copy_sets)
    folds_by_unit = {unit: sample.fold for unit, sample in zip(joined, stored, strict=True) if sample}
    folds_by_id = {sample.sample: sample.fold for sample in removed}
    for unit, name in zip(joined, dataset.ids, strict=False):
        if name in folds_by_id:  # A file that was replaced probably shows the same specimen.
            folds_by_unit.setdefault(unit, folds_by_id[name])
    folds = _assign_new_units(joined[:sample_count], encode_values(dataset.labels), folds_by_unit, fold_count)
    if not any(stored_groups) and not dataset.groups and (joined == units).all():
        return None, folds
    names: dict[int, str] = {}
    for column in stored_groups, declared, ids:
        for unit, value in zip(joined, column, strict=True):
            if value:
                names.setdefault(unit, value)
    return [
        group or names[unit] for group, unit in zip(stored_groups[:sample_count], joined, strict=False)
    ], folds


def follow_renamed_groups(dataset: Dataset, stored: Sequence[StoredSample]) -> list[StoredSample]:
    """Return `stored`, in which a group that the data has renamed has its new name."""
    declared_by_digest = dict(zip(dataset.digests, dataset.groups or (), strict=False))
    declared_names = set(dataset.groups or ())
    current_names = defaultdict(set)
    for sample in stored:
        if sample.group and sample.group not in declared_names and sample.pixels in declared_by_digest:
            current_names[sample.group].add(declared_by_digest[sample.pixels])
    new_names = {group: names.pop() for group, names in current_names.items() if len(names) == 1}
    return [sample._replace(group=new_names.get(sample.group or "", sample.group)) for sample in stored]


def _join_near_copies(units: Indices, anchors: dict[int, int], copy_sets: Indices) -> Indices:
    """Return `units`, with each new unit joined to its near copies. Stored units are never joined."""
    is_stored = np.isin(units, list(anchors))
    components = merge_partitions(
        units.tolist(), np.where(is_stored, -1 - np.arange(len(units)), copy_sets).tolist()
    )
    stored_units = dict(zip(copy_sets[is_stored], units[is_stored], strict=True))
    targets = {}
    for row in np.flatnonzero(~is_stored):
        if copy_sets[row] in stored_units or components[row] not in targets:
            targets[components[row]] = stored_units.get(copy_sets[row], units[row])
    return np.array([targets.get(component, unit) for component, unit in zip(components, units, strict=True)])


def _assign_new_units(
    units: Indices, labels: Indices, folds_by_unit: dict[int, int], fold_count: int
) -> Indices:
    """Return each sample's fold. A unit without one goes to the fold with the fewest of its classes."""
    folds = np.array([folds_by_unit.get(unit, -1) for unit in units])
    counts = np.zeros((fold_count, labels.max() + 1))
    np.add.at(counts, (folds[folds >= 0], labels[folds >= 0]), 1)
    rows_by_unit = defaultdict(list)
    for row in np.flatnonzero(folds < 0):
        rows_by_unit[units[row]].append(row)
    for rows in sorted(rows_by_unit.values(), key=len, reverse=True):
        folds[rows] = fold = np.lexsort([counts.sum(axis=1), counts[:, labels[rows]].sum(axis=1)])[0]
        np.add.at(counts[fold], labels[rows], 1)
    return folds
