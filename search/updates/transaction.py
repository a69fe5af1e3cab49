"""Replacing a run's files by those of its update, so that a kill at any point leaves a usable ensemble.

The update is built in RUN/.update, and is complete once its ensemble.json exists. Until then the run's own
files are unchanged. From then on prediction reads RUN/.update, while its files are copied into the run.
"""

import shutil
from pathlib import Path

from ensemble.artifacts.paths import (
    ENSEMBLE_FILE,
    LOGITS_DIRECTORY,
    REMOVED_FILE,
    UPDATE_DIRECTORY,
    WEIGHTS_DIRECTORY,
)
from ensemble.artifacts.run_record import find_pending_update
from ensemble.artifacts.student_versions import archive_student, remove_test_predictions
from search.storage.backend import Store
from tasks.io.atomic import is_output, write_atomic


def start_update(store: Store) -> Store:
    """Return the store of an empty directory in which to build the updated run."""
    finish_update(store)
    directory = store.path / UPDATE_DIRECTORY
    directory.mkdir()
    return Store(directory, store.location, store.lease)


def commit_update(store: Store) -> None:
    store.upload_files(*_list_files(store.path / UPDATE_DIRECTORY))
    finish_update(store)


def finish_update(store: Store) -> None:
    """Apply a complete update, or discard an incomplete one. Repeating this after a kill is safe."""
    directory = store.path / UPDATE_DIRECTORY
    if not directory.exists():
        return
    files = _list_files(directory)
    if find_pending_update(store.path):
        archive_student(store.path)
        remove_test_predictions(store.path)
        targets = [store.path / file.relative_to(directory) for file in files]
        for file, target in zip(files, targets, strict=True):
            write_atomic(target, file.read_bytes())
        store.upload_files(*targets)
        trial_files = {
            file for name in (LOGITS_DIRECTORY, WEIGHTS_DIRECTORY) for file in (store.path / name).iterdir()
        }
        for file in trial_files.difference(targets):
            if is_output(file, "trial"):
                store.delete_file(file)
        if not (directory / REMOVED_FILE).exists() and is_output(store.path / REMOVED_FILE, "removed"):
            store.delete_file(store.path / REMOVED_FILE)
        store.sync_changes()
    for file in reversed(files):
        store.delete_file(file)
    shutil.rmtree(directory)


def _list_files(directory: Path) -> list[Path]:
    """Return the files under `directory`, with ensemble.json last."""
    files = (path for path in directory.rglob("[!.]*") if path.is_file())
    return sorted(files, key=lambda path: (path.name == ENSEMBLE_FILE, path))
