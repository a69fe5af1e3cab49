"""The groups of a new run: declared, from DICOM headers or from names, and joined by near copies."""

import re
from dataclasses import replace

import numpy as np

from tasks.data.dataset import Dataset
from tasks.data.folds import Indices, encode_values, merge_partitions
from tasks.discovery.sources import can_group_by
from tasks.grouping.name_groups import find_group_pattern
from tasks.grouping.near_copies import compute_descriptors, find_near_copies
from tasks.grouping.record import Grouping
from tasks.runtime.text import format_count, format_list, get_first_capture, get_natural_sort_key


def read_groups(grouping: Grouping | None, dataset: Dataset) -> list[str] | None:
    """Return the declared groups, or else those of the grouping's source. Near copies are not joined."""
    if dataset.groups or not grouping or grouping.source not in ("dicom", "names"):
        return dataset.groups
    names = dataset.patients
    if grouping.pattern:
        names = [get_first_capture(re.search(grouping.pattern, name)) for name in dataset.ids]
    return [name or sample_id for name, sample_id in zip(names, dataset.ids, strict=True)]


def infer_groups(dataset: Dataset, fold_count: int, *, use_metadata: bool) -> tuple[Dataset, Grouping]:
    """Return `dataset` with its groups and notes on them. Near copies are joined even without metadata."""
    if dataset.folds:
        return dataset, Grouping(source="declared" if dataset.groups else None)
    copy_sets = find_near_copies(compute_descriptors(dataset), encode_values(dataset.labels))
    return join_groups(dataset, copy_sets, fold_count, use_metadata=use_metadata)


def join_groups(
    dataset: Dataset, copy_sets: Indices, fold_count: int, *, use_metadata: bool
) -> tuple[Dataset, Grouping]:
    """Return the result of `infer_groups`, for known sets of near copies."""
    grouping = Grouping(source="declared" if dataset.groups else None)
    notes = []
    if use_metadata and not dataset.groups:
        if can_group_by(dataset.patients, dataset.labels):
            grouping = Grouping(source="dicom")
        elif pattern := find_group_pattern(dataset, copy_sets):
            grouping = Grouping(source="names", pattern=pattern)
    groups = read_groups(grouping, dataset)
    if groups and not dataset.groups:
        names = sorted(set(groups), key=get_natural_sort_key)
        notes.append(
            f"There are {len(names):,} groups ({format_list(names)}) from {grouping.describe()}. "
            "Each stays in one fold. Pass another --groups, or --groups none, to overrule this."
        )

    # Identical images share a fold without groups.
    units = merge_partitions(dataset.digests, groups or dataset.ids)
    joined = merge_partitions(units.tolist(), copy_sets.tolist())
    originals = _find_first_rows(copy_sets)
    if rows := np.flatnonzero(units != units[originals]).tolist():
        summary = f"The images suggest {format_count(len(rows), 'near copy')}"
        examples = format_list((f"{dataset.ids[row]} ≈ {dataset.ids[originals[row]]}" for row in rows), 2)
        max_size = max(int(np.bincount(units).max()), len(units) / fold_count)
        if joined.max() + 1 >= fold_count and np.bincount(joined).max() <= max_size:
            names = groups or dataset.ids
            groups = [names[row] for row in _find_first_rows(joined)]
            grouping = grouping.model_copy(update={"near_copy_count": len(rows)})
            notes.append(f"{summary}, such as {examples}. Each shares a group with its original.")
        else:
            notes.append(
                f"{summary} across groups, such as {examples}. Joining those groups would leave too few, "
                "so the score may be too high. Check --groups, or omit it."
            )
    return replace(dataset, groups=groups, notes=dataset.notes + notes), grouping


def _find_first_rows(sets: Indices) -> Indices:
    """Return the first row of each row's set. The set indices must be consecutive."""
    return np.unique(sets, return_index=True)[1][sets]
