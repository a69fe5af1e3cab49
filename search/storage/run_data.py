"""The samples, groups and folds of a run. A new run is the case without stored samples."""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np

from ensemble.artifacts.columns import extract_columns
from ensemble.artifacts.fingerprints import decode_descriptors, encode_descriptors, read_sample_tables
from ensemble.artifacts.run_record import RunRecord, Update
from ensemble.pool.units import capture_units, check_single_value
from search.config.settings import Settings
from search.storage.backend import Store
from tasks.data.dataset import Dataset
from tasks.data.description import add_group_source
from tasks.data.folds import Indices, assign_folds, encode_values, merge_partitions
from tasks.formats.encoding import Encoding, get_outside_range_mask
from tasks.grouping.inference import infer_groups, join_groups, read_groups
from tasks.grouping.near_copies import find_near_copies
from tasks.grouping.record import Grouping
from tasks.grouping.updates import (
    FoldConflictError,
    StoredSample,
    extend_folds,
    follow_renamed_groups,
    match_samples,
)
from tasks.runtime.errors import InputError
from tasks.runtime.text import format_list


@dataclass(frozen=True)
class RunData:
    dataset: Dataset
    folds: Indices
    grouping: Grouping | None = None
    path: str | None = None  # Of the data.
    update: Update | None = None  # Set if the stored trials belong to earlier data.
    removed: list[StoredSample] = field(default_factory=list)  # By this update and by earlier ones.
    has_depleted_classes: bool = False  # The update then keeps the earlier ensemble.
    # The run's name for each group of the data. It differs where near copies have joined groups.
    group_names: dict[str, str] = field(default_factory=dict)


def reconcile_samples(
    dataset: Dataset, settings: Settings, fold_count: int, store: Store, record: RunRecord | None
) -> RunData:
    """Return the samples, groups and folds of the run in `store`. `record` is None for a new run."""
    if record is None:
        grouped, grouping = infer_groups(dataset, fold_count, use_metadata=settings.groups is None)
        grouped = _join_units(grouped, settings.unit, has_named_groups=bool(grouping.source))
        data = RunData(grouped, assign_folds(grouped, fold_count, settings.seed), grouping)
    else:
        try:
            data = _continue_run(dataset, settings, fold_count, store, record)
        except FoldConflictError as error:
            raise InputError(
                f"{store.location} was run on other data or folds: {error}. "
                "Use the same data, --groups, --folds and --seed, or another --out."
            ) from None
    names = zip(read_groups(data.grouping, dataset) or (), data.dataset.groups or (), strict=False)
    described = add_group_source(data.dataset, data.grouping.describe() if data.grouping else "")
    return replace(data, dataset=described, group_names=dict(names))


def _join_units(dataset: Dataset, unit: str | None, *, has_named_groups: bool) -> Dataset:
    """Return `dataset` with groups that contain whole units, each named after its first group or unit."""
    if unit is None:
        return dataset
    units = capture_units(unit, dataset.ids, extract_columns(dataset, dataset.description))
    check_single_value(unit, units, dataset.labels, "label")
    if dataset.folds:
        check_single_value(unit, units, dataset.folds, "fold")
    groups = dataset.groups or units
    joined = merge_partitions(groups, units)
    names = groups if has_named_groups else units
    return replace(dataset, groups=[names[row] for row in np.unique(joined, return_index=True)[1][joined]])


def read_stored_samples(store: Store) -> tuple[list[StoredSample], list[StoredSample]]:
    """Return the run's samples in their stored order, and those that updates have removed."""
    return read_sample_tables(store.path, store.location)


def _continue_run(
    dataset: Dataset, settings: Settings, fold_count: int, store: Store, record: RunRecord
) -> RunData:
    """Return `dataset` with the scale, groups and folds of the run in `store`, or refuse unrelated data."""
    stored, removed = read_stored_samples(store)
    matches = match_samples(dataset, stored)
    matched = set(matches)
    missing = [sample for sample in stored if sample not in matched]
    depleted_classes = _list_depleted_classes(dataset, stored, missing)
    if depleted_classes and not settings.allow_removal and 2 * sum(map(bool, matches)) >= len(matches):
        raise InputError(
            f"The data lacks most of the samples that {store.location} has of the classes "
            f"{format_list(depleted_classes, 10)}. Complete the data, or pass --allow-removal to update the "
            "run without them."
        )
    _check_same_run(dataset, settings, fold_count, store, record, matches, len(stored))
    has_stored_groups = any(sample.group for sample in stored)
    if record.grouping is None and not has_stored_groups and settings.groups is None and all(matches):
        dataset = replace(dataset, groups=None)  # Format 1 inferred no group column.
    if record.layout.groups and has_stored_groups and not dataset.groups:
        raise FoldConflictError(f"it has --groups '{record.layout.groups}'")
    dataset = _adopt_scale(dataset, matches, record.encoding)
    removed += missing

    grouping = record.grouping
    copy_sets = np.arange(len(matches) + len(removed))
    joins_copies = False
    if not all(matches) and not dataset.folds:
        # The groups that a new run finds. More samples can reveal groups that the first ones did not.
        copy_sets = find_near_copies(
            decode_descriptors([*encode_descriptors(dataset), *(sample.descriptor for sample in removed)]),
            encode_values([*dataset.labels, *(sample.label for sample in removed)]),
        )
        _, found = join_groups(
            dataset, copy_sets[: len(matches)], fold_count, use_metadata=settings.groups is None
        )
        joins_copies = found.near_copy_count > 0
        if found.source or not grouping:
            grouping = found
        else:
            grouping = grouping.model_copy(update={"near_copy_count": found.near_copy_count})
        if settings.groups is None:
            dataset = replace(dataset, groups=read_groups(grouping, dataset))
    elif dataset.groups and not has_stored_groups:
        grouping = Grouping(source="declared")

    if settings.unit:
        dataset = replace(dataset, groups=read_groups(grouping, dataset))
        dataset = _join_units(dataset, settings.unit, has_named_groups=bool(dataset.groups))
    renamed = follow_renamed_groups(dataset, [*stored, *removed])
    removed = renamed[len(stored) :]
    try:
        groups, folds = extend_folds(
            dataset, match_samples(dataset, renamed[: len(stored)]), removed, copy_sets, len(record.folds)
        )
    except FoldConflictError as error:
        if grouping and grouping.source in ("dicom", "names") and settings.groups is None:
            raise FoldConflictError(f"{error} (the groups come from {grouping.describe()})") from None
        raise
    if dataset.folds:
        folds = assign_folds(dataset, fold_count, settings.seed)
        stored_folds = {sample.pixels: sample.fold for sample in [*removed, *stored]}
        for name, digest, fold in zip(dataset.ids, dataset.digests, folds, strict=True):
            if stored_folds.get(digest, fold) != fold:
                raise FoldConflictError(f"{name} has a changed fold")
    if tuple(np.unique(folds)) != record.folds:
        raise FoldConflictError(f"it has {len(record.folds)} folds, and these samples fill {len(set(folds))}")
    notes = _check_separated_copies(dataset, matches, removed, folds, copy_sets, joins_copies)

    dataset = replace(dataset, groups=groups, notes=dataset.notes + notes)
    current_digests = set(dataset.digests)
    removed = [sample for sample in dict.fromkeys(removed) if sample.pixels not in current_digests]
    return RunData(
        dataset,
        folds,
        grouping,
        update=_count_changes(dataset, matches, len(stored)),
        removed=removed,
        has_depleted_classes=bool(depleted_classes),
    )


def _list_depleted_classes(
    dataset: Dataset, stored: list[StoredSample], missing: list[StoredSample]
) -> list[str]:
    """Return the classes that have lost most of their samples. A moved or replaced file is not lost."""
    stored_counts = Counter(sample.label for sample in stored)
    missing_counts = Counter(sample.label for sample in missing)
    current_counts = Counter(dataset.labels)
    return [
        f"{label} ({missing_counts[label]:,} of {count:,})"
        for label, count in sorted(stored_counts.items())
        if 2 * missing_counts[label] > count > 2 * current_counts[label]
    ]


def _check_same_run(
    dataset: Dataset,
    settings: Settings,
    fold_count: int,
    store: Store,
    record: RunRecord,
    matches: list[StoredSample | None],
    stored_count: int,
) -> None:
    shared_count = sum(map(bool, matches))
    if 2 * shared_count < stored_count and not settings.allow_removal:
        raise FoldConflictError(f"the data has only {shared_count:,} of its {stored_count:,} samples")
    if 2 * shared_count < len(matches):
        raise FoldConflictError(f"{len(matches) - shared_count:,} of these {len(matches):,} samples are new")
    if record.encoding.kind != dataset.encoding.kind:
        raise InputError(
            f"{store.location} read the frames as {record.encoding.kind}, but this command reads them as "
            f"{dataset.encoding.kind}. Use the same --frames, or another --out."
        )
    if not dataset.folds and fold_count != len(record.folds):
        raise FoldConflictError(f"it has {len(record.folds)} folds, not {fold_count}")
    if not dataset.folds and settings.seed != record.settings.get("seed", settings.seed):
        raise FoldConflictError(f"its folds have the seed {record.settings['seed']}, not {settings.seed}")


def _check_separated_copies(
    dataset: Dataset,
    matches: list[StoredSample | None],
    removed: list[StoredSample],
    folds: Indices,
    copy_sets: Indices,
    joins_copies: bool,
) -> list[str]:
    """Return a note on near copies in different folds, or refuse them if a new run would join them.

    One in a hundred of the new samples, or of all, is tolerated, since so many matches may be false.
    """
    ids = [*dataset.ids, *(sample.sample for sample in removed)]
    all_folds = [*folds.tolist(), *(sample.fold for sample in removed)]
    is_new = [not sample for sample in [*matches, *removed]]
    originals: dict[int, int] = {}  # Set → its first row, which is a stored one if possible.
    stored_folds = set()
    separated = []
    for row in np.argsort(is_new, kind="stable").tolist():
        original = originals.setdefault(copy_sets[row], row)
        if not is_new[row]:
            stored_folds.add((copy_sets[row], all_folds[row]))
        is_inherited = is_new[row] and (copy_sets[row], all_folds[row]) in stored_folds
        if row < len(matches) and all_folds[row] != all_folds[original] and not is_inherited:
            separated.append((row, original))
    if not separated:
        return []
    row, original = separated[-1]
    example = (
        f"{ids[row]} is a near copy of {ids[original]} in fold {all_folds[original]}, "
        f"but its group is in fold {all_folds[row]}"
    )
    new_count = sum(is_new[row] for row, _ in separated)
    if joins_copies and (100 * new_count > sum(is_new) or 100 * len(separated) > len(matches)):
        raise FoldConflictError(f"{example}; remove such copies ({len(separated):,}) or correct their groups")
    return [f"Near copies in another fold than their originals ({len(separated):,}): {example}."]


def _adopt_scale(dataset: Dataset, matches: list[StoredSample | None], encoding: Encoding) -> Dataset:
    """Return `dataset` with the run's scale, which its networks need. Refuse many samples far outside it."""
    if not (rows := [row for row, match in enumerate(matches) if not match]):
        return replace(dataset, encoding=encoding)
    assert dataset.thumbnails is not None
    is_outside = get_outside_range_mask(encoding, dataset.thumbnails[rows])
    outside_ids = [dataset.ids[row] for row in compress(rows, is_outside)]
    message = (
        f"New samples far outside the run's value range ({len(outside_ids):,}): {format_list(outside_ids)}."
    )
    if len(outside_ids) > 1 + len(matches) // 100:  # As many outliers as a new run would tolerate.
        raise InputError(f"{message} Convert them to that range, or choose another --out to fit a new one.")
    return replace(
        dataset, encoding=encoding, notes=[*dataset.notes, message] if outside_ids else dataset.notes
    )


def _count_changes(dataset: Dataset, matches: list[StoredSample | None], stored_count: int) -> Update | None:
    pairs = [(row, match) for row, match in enumerate(matches) if match]
    groups = dataset.list_groups()
    update = Update(
        relabelled=sum(dataset.labels[row] != match.label for row, match in pairs),
        added=len(matches) - len(pairs),
        removed=stored_count - len(pairs),
        renamed=sum(dataset.ids[row] != match.sample for row, match in pairs),
        regrouped=sum(groups[row] != match.group for row, match in pairs),
    )
    return None if update == Update() else update
