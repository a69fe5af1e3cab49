"""Replacing a run's ensemble.json, so that distilled/ and test.csv never belong to another ensemble."""

from itertools import count
from pathlib import Path

from ensemble.artifacts.paths import (
    ARCHIVED_STUDENT_PREFIX,
    ENSEMBLE_FILE,
    STUDENT_DIRECTORY,
    TEST_PREDICTIONS_FILE,
)
from ensemble.artifacts.schema import Ensemble, Student, read_ensemble, write_ensemble
from ensemble.config import Selection
from tasks.io.atomic import is_output
from tasks.runtime.errors import InputError
from tasks.runtime.messages import logger


def replace_ensemble(run_directory: Path, ensemble: Ensemble) -> None:
    """Write `ensemble` as the run's ensemble.json, and restore an archived student that matches it."""
    student_directory = run_directory / STUDENT_DIRECTORY
    if not read_matching_student(ensemble, student_directory) and (archive := archive_student(run_directory)):
        logger.info(f"The distilled network has a different teacher, so it is moved to {archive.name}.")
    if not ensemble.has_test_results:
        remove_test_predictions(run_directory)
        if (run_directory / TEST_PREDICTIONS_FILE).exists():
            logger.info(
                f"Note: {TEST_PREDICTIONS_FILE} is user-written or edited and does not match this ensemble."
            )
    write_ensemble(run_directory / ENSEMBLE_FILE, ensemble)
    for directory in sorted(run_directory.glob(f"{ARCHIVED_STUDENT_PREFIX}*")):
        if not student_directory.exists() and read_matching_student(ensemble, directory):
            directory.rename(student_directory)


def warn_of_dropped_options(run_directory: Path, selection: Selection) -> None:
    """Log the options that change predictions, if the run's ensemble has them and `selection` does not."""
    try:
        previous = read_ensemble(run_directory / ENSEMBLE_FILE)
    except InputError, OSError:
        return
    dropped_options = []
    if previous.unit and not selection.unit:
        dropped_options.append(f"--unit '{previous.unit}'")
    if previous.threshold is not None and not (selection.sensitivity or selection.specificity):
        dropped_options.append(f"the threshold for {previous.positive}")
    if dropped_options:
        logger.info(
            f"Note: This command drops {' and '.join(dropped_options)} from the run's ensemble. "
            "To keep an option, repeat it."
        )


def remove_test_predictions(run_directory: Path) -> None:
    """Delete test.csv before the ensemble is replaced, unless the user wrote or edited it."""
    if is_output(path := run_directory / TEST_PREDICTIONS_FILE, "predictions"):
        path.unlink()
        logger.info(f"Removed the earlier {TEST_PREDICTIONS_FILE}.")


def archive_student(run_directory: Path) -> Path | None:
    """Rename distilled/ to an unused archive name and return that path, or None without a student."""
    if not (run_directory / STUDENT_DIRECTORY / ENSEMBLE_FILE).exists():
        return None
    archive = next(
        path
        for number in count(1)
        if not (path := run_directory / f"{ARCHIVED_STUDENT_PREFIX}{number}").exists()
    )
    return (run_directory / STUDENT_DIRECTORY).rename(archive)


def read_matching_student(ensemble: Ensemble, directory: Path) -> Student | None:
    """Return the student in `directory` if its teacher is `ensemble`, and otherwise None."""
    try:
        student = read_ensemble(directory / ENSEMBLE_FILE)
    except InputError, OSError:
        return None
    return student if isinstance(student, Student) and student.teacher.is_equivalent(ensemble) else None
