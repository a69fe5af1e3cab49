"""Ensemble selection from the trials that a run has completed so far."""

from dataclasses import replace

from ensemble.artifacts.schema import Ensemble
from ensemble.config import Selection
from ensemble.pool.pool import Pool
from ensemble.pool.readers import read_pool
from ensemble.selection.build import build_ensemble
from search.storage.run_directory import RunDirectory


def select_ensemble(run_directory: RunDirectory, selection: Selection) -> tuple[Pool, Ensemble]:
    with run_directory.deletion_lock:
        pool = replace(read_pool(run_directory.path), timing=run_directory.record.timing)
    return pool, build_ensemble(pool, selection, run_directory.record.steered)
