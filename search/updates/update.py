"""Updating a run: its outdated trials become ordinary jobs, whose results replace them as one transaction."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from ensemble.artifacts.paths import ARCHIVED_ENSEMBLE_PREFIX, ENSEMBLE_FILE, HISTORY_FILE
from ensemble.artifacts.schema import write_ensemble
from ensemble.export import export_bundle
from search.jobs import Proposal
from search.plans import FixedPlan, Workspace
from search.postprocessing.selection import select_ensemble
from search.storage.backend import Store
from search.storage.history import History, write_history
from search.storage.run_directory import RunDirectory, renew_candidate
from search.updates.transaction import commit_update, start_update
from tasks.features.store import FEATURES_DIRECTORY
from tasks.io.atomic import write_atomic
from tasks.models.checkpoint import read_candidate, read_checkpoint, serialize_checkpoint
from tasks.recipe import Candidate
from tasks.runtime.errors import InputError
from tasks.runtime.messages import logger
from tasks.runtime.text import format_list


def update_run(workspace: Workspace) -> None:
    """Replace the trials and the ensemble of an outdated run by those for its current data and plug-ins."""
    outdated = workspace.run_directory
    store = outdated.store
    data = outdated.data
    changes = f"Samples: {data.update.describe()}" if data.update else "The code of a plug-in has changed"
    _check_updatable(outdated, changes)
    logger.info(f"Updating {store.location}. {changes}.")
    outdated.require_disk_space(sum(file.stat().st_size for file in store.path.glob("weights/*")))

    # Covariate members are fitted again after the search. The sheet may have lost their earlier columns.
    image_candidates = [
        candidate for candidate in outdated.trials.values() if not candidate.recipe.covariates
    ]
    renewed = {
        candidate: renew_candidate(candidate) for candidate in image_candidates or outdated.trials.values()
    }
    renamed_members = {
        name: new.members[head] for old, new in renewed.items() for head, name in old.members.items()
    }
    record = outdated.record
    if all(candidate.recipe.frozen for candidate in renewed):  # No model has then seen a removed sample.
        data = replace(data, removed=[])
    updated = RunDirectory(start_update(store), data, workspace.settings, feature_store=store)
    updated.record = record.model_copy(
        update={
            "updates": (*record.updates, data.update) if data.update else record.updates,
            "steered": tuple(renamed_members.get(name, name) for name in record.steered),
        }
    )
    updated.initialize_files()
    proposals = [
        Proposal(new, tuple(fold for fold in record.folds if fold not in outdated.list_missing_folds(old)))
        for old, new in renewed.items()
    ]
    if missing := FixedPlan(replace(workspace, run_directory=updated), proposals, outdated).execute():
        raise InputError(f"The update failed, and {store.location} is unchanged. {missing[0]}")
    if (store.path / HISTORY_FILE).exists():
        history = _update_history(History.read(store.path / HISTORY_FILE), renewed, bool(data.update))
        write_history(updated.path / HISTORY_FILE, history)
    _, ensemble = select_ensemble(updated, workspace.settings.selection.remove_latency_limit())
    if data.has_depleted_classes and (store.path / ENSEMBLE_FILE).exists():
        name = f"{ARCHIVED_ENSEMBLE_PREFIX}{len(record.updates) + 1}"
        export_bundle(store.path, store.path / name)
        logger.info(f"Note: The ensemble from before this removal is the bundle {store.location}/{name}.")
    removed_digests = {sample.pixels for sample in outdated.data.removed}
    removed_digests.difference_update(workspace.test.digests if workspace.test else ())
    stale_keys = {old.extractor_key for old in renewed} - {new.extractor_key for new in renewed.values()}
    _prune_features(store, removed_digests, stale_keys)
    write_ensemble(updated.path / ENSEMBLE_FILE, ensemble)  # From here on, readers see the update.
    commit_update(store)


def _prune_features(store: Store, removed_digests: set[str], stale_keys: set[str]) -> None:
    """Delete the features of removed samples, and those of extractors whose code has changed."""
    if not removed_digests and not stale_keys:
        return
    for path in store.path.glob(f"{FEATURES_DIRECTORY}/[!.]*-features.safetensors"):
        with suppress(InputError, KeyError):  # The feature store ignores a damaged shard.
            candidate = read_candidate(path)
            arrays = read_checkpoint(path)
            is_kept = np.array([key.tobytes().decode() not in removed_digests for key in arrays["pixels"]])
            if candidate.extractor_key in stale_keys or not is_kept.any():
                store.delete_file(path)
            elif not is_kept.all():
                arrays |= {name: arrays[name][is_kept] for name in ("pixels", "features")}
                write_atomic(path, serialize_checkpoint(candidate, arrays))


def _check_updatable(outdated: RunDirectory, changes: str) -> None:
    location = outdated.store.location
    assert outdated.previous_record
    if not outdated.list_complete_candidates():
        raise InputError(
            f"{location} has no complete member to update ({changes}). Use the same data, or another --out."
        )
    changed_classes = set(outdated.previous_record.classes).symmetric_difference(outdated.class_names)
    if changed_classes and not all(candidate.recipe.frozen for candidate in outdated.trials.values()):
        raise InputError(
            f"The classes {format_list(sorted(changed_classes))} are new or gone, but the fine-tuned "
            f"networks of {location} have one output for each earlier class. "
            "Correct the labels, or choose another --out."
        )


def _update_history(history: History, renewed: dict[Candidate, Candidate], has_new_data: bool) -> History:
    """Return the history in which further budget repeats the fine-tuned portfolio on new data."""
    for attempt in history.attempts:
        attempt.candidate = renewed.get(attempt.candidate, attempt.candidate)
        if has_new_data and not attempt.candidate.recipe.frozen:
            attempt.portfolio_id = None
    return history
