"""The samples, groups and folds of a run: chosen for a new run, and continued for a stored one."""

from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np

from ensemble.artifacts.fingerprints import decode_descriptors, encode_descriptors, read_fingerprint_table
from ensemble.artifacts.paths import FINGERPRINT_FILE, REMOVED_FILE, SAMPLES_FILE
from ensemble.artifacts.run_record import RunRecord, Update
from search.config.settings import Settings
from search.storage.backend import Store
from tasks.data.dataset import Dataset
from tasks.data.folds import Indices, assign_folds
from tasks.data.resize import Shape
from tasks.formats.encoding import Encoding, get_outside_range_mask
from tasks.grouping.inference import infer_groups, read_groups
from tasks.grouping.record import Grouping
from tasks.grouping.updates import (
    FoldConflictError,
    StoredSample,
    extend_folds,
    follow_renamed_groups,
    match_samples,
)
from tasks.io.parquet import read_parquet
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


def reconcile_samples(
    dataset: Dataset, settings: Settings, fold_count: int, store: Store, record: RunRecord | None
) -> RunData:
    """Return the samples, groups and folds of the run in `store`. `record` is None for a new run."""
    if record is None:
        return split_new_data(dataset, settings, fold_count)
    return continue_stored_data(dataset, settings, fold_count, store, record)


def split_new_data(dataset: Dataset, settings: Settings, fold_count: int) -> RunData:
    dataset, grouping = infer_groups(dataset, fold_count, use_metadata=settings.groups is None)
    return RunData(dataset, assign_folds(dataset, fold_count, settings.seed), grouping)


def continue_stored_data(
    dataset: Dataset, settings: Settings, fold_count: int, store: Store, record: RunRecord
) -> RunData:
    """Return `dataset` with the scale, groups and folds of the run in `store`, or refuse unrelated data."""

    def create_error(difference: str) -> InputError:
        return InputError(
            f"{store.location} was run on other data or folds: {difference}. "
            "Use the same data, --groups, --folds and --seed, or another --out."
        )

    stored, removed = read_stored_samples(store)
    matches = match_samples(dataset, stored)
    shared_count = sum(map(bool, matches))
    if 2 * shared_count < max(len(stored), len(matches)):
        raise create_error(
            f"only {shared_count:,} of its {len(stored):,} samples are among these {len(matches):,}"
        )
    if record.encoding.kind != dataset.encoding.kind:
        raise InputError(
            f"{store.location} read the frames as {record.encoding.kind}, but this command reads them as "
            f"{dataset.encoding.kind}. Use the same --frames, or another --out."
        )
    if not dataset.folds and fold_count != len(record.folds):
        raise create_error(f"it has {len(record.folds)} folds, not {fold_count}")
    if not dataset.folds and settings.seed != record.settings.get("seed", settings.seed):
        raise create_error(f"its folds have the seed {record.settings['seed']}, not {settings.seed}")

    has_stored_groups = any(sample.group for sample in stored)
    if record.grouping is None and not has_stored_groups and settings.groups is None:
        dataset = replace(dataset, groups=None)  # Format 1 inferred no group column.
    if record.layout.groups and has_stored_groups and not dataset.groups:
        raise create_error(f"it has --groups '{record.layout.groups}'")
    dataset = _adopt_scale(dataset, matches, record.encoding)
    inference_note = ""
    if not dataset.groups and record.grouping and settings.groups is None and not all(matches):
        dataset = replace(dataset, groups=read_groups(record.grouping, dataset))
        inference_note = f" (the groups come from {record.grouping.describe()})" if dataset.groups else ""
    current_digests = set(dataset.digests)
    matched = set(matches)
    removed += [sample for sample in stored if sample not in matched]
    renamed = follow_renamed_groups(dataset, [*stored, *removed])
    removed = renamed[len(stored) :]
    descriptors = decode_descriptors(
        [*encode_descriptors(dataset), *(sample.descriptor for sample in removed)]
    )
    try:
        groups, folds = extend_folds(
            dataset, match_samples(dataset, renamed[: len(stored)]), removed, descriptors, len(record.folds)
        )
    except FoldConflictError as error:
        raise create_error(f"{error}{inference_note}") from None
    if dataset.folds:
        folds = assign_folds(dataset, fold_count, settings.seed)
        stored_folds = {sample.pixels: sample.fold for sample in [*removed, *stored]}
        for name, digest, fold in zip(dataset.ids, dataset.digests, folds, strict=True):
            if stored_folds.get(digest, fold) != fold:
                raise create_error(f"{name} has a changed fold")
    if tuple(np.unique(folds)) != record.folds:
        raise create_error(f"it has {len(record.folds)} folds, and these samples fill {len(set(folds))}")

    dataset = replace(dataset, groups=groups)
    grouping = record.grouping
    if groups and not has_stored_groups:
        grouping = Grouping(source="declared" if settings.groups else None)
    removed = [sample for sample in dict.fromkeys(removed) if sample.pixels not in current_digests]
    return RunData(
        dataset, folds, grouping, update=_count_changes(dataset, matches, len(stored)), removed=removed
    )


def _adopt_scale(dataset: Dataset, matches: list[StoredSample | None], encoding: Encoding) -> Dataset:
    """Return `dataset` with the run's scale, which its networks need. Refuse many samples far outside it."""
    if not (rows := [row for row, match in enumerate(matches) if not match]):
        return replace(dataset, encoding=encoding)
    is_outside = get_outside_range_mask(encoding, dataset.read_stacks(Shape(64, "pad"), np.array(rows)))
    outside_ids = [dataset.ids[row] for row in compress(rows, is_outside)]
    message = (
        f"New samples far outside the run's value range ({len(outside_ids):,}): {format_list(outside_ids)}."
    )
    if len(outside_ids) > 1 + len(matches) // 100:  # As many outliers as a new run would tolerate.
        raise InputError(f"{message} Convert them to that range, or choose another --out to fit a new one.")
    return replace(dataset, encoding=encoding, notes=dataset.notes + [message] * bool(outside_ids))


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


def read_stored_samples(store: Store) -> tuple[list[StoredSample], list[StoredSample]]:
    """Return the run's samples in their stored order, and those that updates have removed."""
    file = FINGERPRINT_FILE
    try:
        fingerprints = {row["sample"]: row for row in read_fingerprint_table(store.path / file).to_pylist()}
        file = SAMPLES_FILE
        rows = read_parquet(store.path / file).to_pylist()
        stored = [StoredSample(**row | fingerprints[row["sample"]]) for row in rows]
        file = REMOVED_FILE
        removed = [
            StoredSample(**row) for path in store.path.glob(file) for row in read_parquet(path).to_pylist()
        ]
    except (InputError, KeyError, TypeError) as error:
        raise InputError(
            f"{store.location}/{file} is damaged, so the data cannot be checked. "
            "Restore the file, or choose another --out."
        ) from error
    return stored, removed
