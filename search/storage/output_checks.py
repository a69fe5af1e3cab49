"""Checking, before any work, that a search replaces only its own files in the output directory."""

from pathlib import Path

from ensemble.artifacts.bundle import check_replaceable
from ensemble.artifacts.output_checks import check_not_bundle
from ensemble.artifacts.paths import (
    COLUMNS_FILE,
    ENSEMBLE_FILE,
    FINGERPRINT_FILE,
    HISTORY_FILE,
    LABEL_ERRORS_FILE,
    LOG_FILE,
    LOGITS_DIRECTORY,
    PAPER_FILE,
    REMOVED_FILE,
    REPORT_FILE,
    RUN_FILE,
    SAMPLES_FILE,
    STUDENT_DIRECTORY,
    TEST_COLUMNS_FILE,
    TEST_PREDICTIONS_FILE,
    TEST_SAMPLES_FILE,
    THUMBNAILS_FILE,
    TIMES_FILE,
    WEIGHTS_DIRECTORY,
)
from search.config.settings import Settings
from tasks.features.store import FEATURES_DIRECTORY
from tasks.io.atomic import check_output
from tasks.io.output_kinds import OUTPUT_LIST_FILE, TRIAL_NAME, OutputKind
from tasks.runtime.errors import InputError

_RUN_FILES: dict[str, OutputKind] = {
    RUN_FILE: "run",
    OUTPUT_LIST_FILE: "outputs",
    FINGERPRINT_FILE: "fingerprint",
    SAMPLES_FILE: "samples",
    REMOVED_FILE: "removed",
    COLUMNS_FILE: "columns",
    ENSEMBLE_FILE: "ensemble",
    f"{STUDENT_DIRECTORY}/{ENSEMBLE_FILE}": "ensemble",
    TIMES_FILE: "times",
    THUMBNAILS_FILE: "pictures",
    REPORT_FILE: "report",
    LABEL_ERRORS_FILE: "mistakes",
    LOG_FILE: "log",
}


def check_run_outputs(directory: Path, settings: Settings, has_test: bool) -> None:
    """Raise InputError if the search would replace or move a file that it did not write."""
    check_not_bundle(directory)
    outputs = dict(_RUN_FILES)
    if has_test:
        outputs[TEST_PREDICTIONS_FILE] = "predictions"
        outputs[TEST_SAMPLES_FILE] = "test_samples"
        outputs[TEST_COLUMNS_FILE] = "columns"
    if not settings.is_grid:
        outputs[HISTORY_FILE] = "history"
    if settings.ensembles or settings.positive or settings.preset:
        outputs[PAPER_FILE] = "paper"
    for name, kind in outputs.items():
        check_output(directory / name, kind)
    for path in (directory / name for name in (LOGITS_DIRECTORY, WEIGHTS_DIRECTORY, FEATURES_DIRECTORY)):
        if path.exists(follow_symlinks=False) and not path.is_dir():
            raise InputError(f"{path} is not a directory. Move it, or choose another --out.")
    for path in directory.glob(f"{WEIGHTS_DIRECTORY}/*-pretrained*.safetensors"):
        check_output(path, "backbone")
    for path in directory.glob(f"{LOGITS_DIRECTORY}/[!._]*.parquet"):
        if not TRIAL_NAME.fullmatch(path.name):
            raise InputError(f"{path} is not a trial of this search. Move it, or choose another --out.")
    if settings.distill:
        check_replaceable(directory / STUDENT_DIRECTORY)
