"""Ensemble selection from the trials that a run has completed so far."""

from dataclasses import replace

from ensemble.artifacts.reproduction import Reproduction, compute_run_fingerprint
from ensemble.artifacts.schema import Ensemble
from ensemble.config import Selection
from ensemble.pool.pool import Pool
from ensemble.pool.readers import read_pool
from ensemble.selection.build import build_ensemble
from search.storage.run_directory import RunDirectory
from tasks.runtime.messages import logger


def select_ensemble(run_directory: RunDirectory, selection: Selection) -> tuple[Pool, Ensemble]:
    with run_directory.deletion_lock:
        pool = replace(read_pool(run_directory.path), timing=run_directory.record.timing)
    pinned = _find_pinned_ensemble(run_directory, pool, selection)
    return pool, build_ensemble(pool, selection, run_directory.record.steered, pinned)


def _find_pinned_ensemble(
    run_directory: RunDirectory, pool: Pool, selection: Selection
) -> Reproduction | None:
    """Return the table [reproduce] of the settings, if its fusion applies to this run."""
    record = run_directory.record
    if not (table := record.settings.get("reproduce")):
        return None
    pinned = Reproduction.model_validate(table)
    is_same_run = pinned.fingerprint == compute_run_fingerprint(
        record.fingerprint, run_directory.split.folds, selection
    )
    if is_same_run and not selection.max_ms and all(member.name in pool.members for member in pinned.members):
        return pinned
    logger.info(
        "Note: The data, folds, trials or selection settings differ from those of the run in [reproduce], "
        "so its candidates are weighted again."
    )
    return None
