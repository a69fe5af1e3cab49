"""The groups of a new run: declared, from DICOM headers or from names, and joined by near copies."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tasks.data.dataset import Dataset
from tasks.data.folds import Indices, encode_values, merge_partitions
from tasks.discovery.sources import can_group_by
from tasks.grouping.name_groups import find_group_pattern
from tasks.grouping.near_copies import compute_descriptors, find_near_copies
from tasks.grouping.record import Grouping
from tasks.grouping.sequences import find_numbered_runs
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
    grouping = Grouping(source="declared" if dataset.groups else None)
    if dataset.folds:
        return dataset, grouping
    assert dataset.thumbnails is not None
    labels = encode_values(dataset.labels)
    descriptors = compute_descriptors(dataset.thumbnails)
    copy_sets = split_class_sized_sets(find_near_copies(descriptors), labels)
    notes = []
    if use_metadata and not dataset.groups:
        if can_group_by(dataset.patients, dataset.labels):
            grouping = Grouping(source="dicom")
        elif pattern := find_group_pattern(dataset.ids, labels, dataset.thumbnails, copy_sets):
            grouping = Grouping(source="names", pattern=pattern)
        elif (runs := find_numbered_runs(dataset.ids, labels, descriptors, copy_sets)) is not None:
            copy_sets = split_class_sized_sets(merge_partitions(copy_sets.tolist(), runs.tolist()), labels)
    groups = read_groups(grouping, dataset)
    if groups and not dataset.groups:
        notes.append(_format_inferred_groups(groups, grouping))

    # Identical images share a fold without groups.
    units = merge_partitions(dataset.digests, groups or dataset.ids)
    joined = merge_partitions(units.tolist(), copy_sets.tolist())
    if pairs := _list_separated_copies(copy_sets, units):
        count = len(pairs)
        summary = f"The images suggest {format_count(count, 'near copy')}"
        examples = format_list(
            (f"{dataset.ids[first]} ≈ {dataset.ids[second]}" for first, second in pairs), 2
        )
        max_size = max(int(np.bincount(units).max()), len(units) / fold_count)
        if joined.max() + 1 >= fold_count and np.bincount(joined).max() <= max_size:
            names = groups or dataset.ids
            groups = [names[row] for row in np.unique(joined, return_index=True)[1][joined]]
            grouping = grouping.model_copy(update={"near_copy_count": count})
            notes.append(f"{summary}, such as {examples}. Each shares a group with its original.")
        else:
            notes.append(
                f"{summary} across groups, such as {examples}. Joining those groups would leave too few, "
                "so the score may be too high. Check --groups, or omit it."
            )
    return replace(dataset, groups=groups, notes=dataset.notes + notes), grouping


def split_class_sized_sets(copy_sets: Indices, labels: Indices) -> Indices:
    """Return consecutive set indices, without the sets that hold most of a class.

    Such a set describes a uniform class, which no model could learn if it were in one fold.
    """
    (set_indices, set_labels), counts = np.unique([copy_sets, labels], axis=1, return_counts=True)
    is_split = np.isin(copy_sets, set_indices[2 * counts > np.bincount(labels)[set_labels]])
    return encode_values(np.where(is_split, -1 - np.arange(len(labels)), copy_sets).tolist())


def _list_separated_copies(copy_sets: Indices, units: Indices) -> list[tuple[int, int]]:
    """Return each row that lies in another unit than the first row of its set, with that first row."""
    first_rows = np.unique(copy_sets, return_index=True)[1][copy_sets]
    return [(int(row), int(first_rows[row])) for row in np.flatnonzero(units != units[first_rows])]


def _format_inferred_groups(groups: Sequence[str], grouping: Grouping) -> str:
    names = sorted(set(groups), key=get_natural_sort_key)
    evidence = ", whose samples look alike" if grouping.pattern else ""
    return (
        f"There are {len(names):,} groups ({format_list(names)}) from {grouping.describe()}{evidence}. "
        "Each stays in one fold. Pass another --groups, or --groups none, to overrule this."
    )
