"""Updating a run: heads are refitted on cached features, and fine-tuned models score the new samples."""

import numpy as np
import torch
from numpy.typing import NDArray

from ensemble.artifacts.paths import ENSEMBLE_FILE, HISTORY_FILE
from ensemble.artifacts.schema import write_ensemble
from search.config.settings import Settings
from search.postprocessing.selection import select_ensemble
from search.storage.history import History, write_history
from search.storage.run_data import read_stored_samples
from search.storage.run_directory import RunDirectory
from search.updates.rescoring import rescore_trial
from search.updates.transaction import commit_update, start_update
from tasks.colorizations.builtin import colorize_dataset
from tasks.models.checkpoint import get_frozen_weights_path, read_checkpoint
from tasks.recipe import Candidate
from tasks.runtime.device import get_default_device
from tasks.runtime.errors import InputError
from tasks.runtime.messages import logger
from tasks.runtime.progress import track_progress
from tasks.runtime.resources import get_core_count
from tasks.runtime.text import format_list
from tasks.training.runner import TrialRunner


def update_run(outdated: RunDirectory, settings: Settings) -> None:
    """Replace the trials and the ensemble of a run by those for `outdated.data`."""
    store = outdated.store
    data = outdated.data
    assert data.update
    assert outdated.previous_record
    if not outdated.list_complete_candidates():
        raise InputError(
            f"{store.location} was run on other data ({data.update.describe()}), and has no complete member "
            "to update. Use the same data, or another --out."
        )
    candidates = list(dict.fromkeys(outdated.trials.values()))
    changed_classes = set(outdated.previous_record.classes).symmetric_difference(outdated.class_names)
    if changed_classes and not all(candidate.recipe.frozen for candidate in candidates):
        raise InputError(
            f"The classes {format_list(sorted(changed_classes))} are new or gone, but the fine-tuned "
            f"networks of {store.location} have one output for each earlier class. "
            "Correct the labels, or choose another --out."
        )
    logger.info(f"Updating {store.location}. Samples: {data.update.describe()}.")
    outdated.require_disk_space(sum(file.stat().st_size for file in store.path.glob("weights/*")))
    updated = RunDirectory(start_update(store), data, settings)
    updated.record = outdated.record.model_copy(update={"updates": (*outdated.record.updates, data.update)})
    updated.initialize_files()
    device = get_default_device(settings.gpus_per_trial != 0)
    with track_progress() as report_progress:
        for index, candidate in enumerate(candidates):
            report_progress("Updating the members", index, len(candidates))
            (_refit_frozen if candidate.recipe.frozen else _rescore_tuned)(
                candidate, outdated, updated, device
            )
    if (store.path / HISTORY_FILE).exists():
        write_history(updated.path / HISTORY_FILE, _update_history(History.read(store.path / HISTORY_FILE)))
    _, ensemble = select_ensemble(updated, settings.selection.remove_latency_limit())
    write_ensemble(updated.path / ENSEMBLE_FILE, ensemble)
    commit_update(store)


def _refit_frozen(
    candidate: Candidate, outdated: RunDirectory, updated: RunDirectory, device: torch.device
) -> None:
    pretrained = read_checkpoint(get_frozen_weights_path(outdated.path, candidate))
    runner = TrialRunner(device, get_core_count())
    cached = outdated.feature_cache.read_features(candidate)
    trials = runner.run_trials(
        candidate, updated.record.folds, updated.split, _colorize(candidate, updated), pretrained, cached
    )
    if runner.new_features is not None:
        outdated.feature_cache.write_features(candidate, runner.new_features)
    for trial in trials:
        updated.write_trial(candidate, trial, pretrained)


def _rescore_tuned(
    candidate: Candidate, outdated: RunDirectory, updated: RunDirectory, device: torch.device
) -> None:
    stored, _ = read_stored_samples(outdated.store)
    channels = _colorize(candidate, updated)
    for fold in set(updated.record.folds).difference(outdated.list_missing_folds(candidate)):
        trial = rescore_trial(
            outdated.path,
            candidate,
            fold,
            stored,
            updated.data.dataset.digests,
            updated.split,
            channels,
            device,
        )
        updated.write_trial(candidate, trial, {})


def _colorize(candidate: Candidate, run_directory: RunDirectory) -> NDArray[np.generic]:
    dataset = run_directory.data.dataset
    return colorize_dataset(candidate.colorization, dataset.stacks[candidate.recipe.shape], dataset.encoding)


def _update_history(history: History) -> History:
    """Return the history in which further budget repeats the fine-tuned portfolio on the new data."""
    for attempt in history.attempts:
        if not attempt.candidate.recipe.frozen:
            attempt.portfolio_id = None
    return history
