"""The model of run.json: a run's settings, and the properties of its data that prediction requires."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ensemble.artifacts.guidance import Guidance
from ensemble.artifacts.paths import ENSEMBLE_FILE, RUN_FILE, UPDATE_DIRECTORY
from ensemble.artifacts.schema import Timing, VersionedRecord
from ensemble.config import Selection
from tasks.data.color_mode import ColorMode
from tasks.discovery.layout import Description, Layout
from tasks.formats.encoding import Encoding
from tasks.grouping.record import Grouping
from tasks.runtime.errors import InputError


class Update(BaseModel, frozen=True):
    """The number of samples that one update changed in each way."""

    relabelled: int = 0
    added: int = 0
    removed: int = 0
    renamed: int = 0
    regrouped: int = 0

    def describe(self) -> str:
        counts = [f"{count:,} {change}" for change, count in self if count]
        return ", ".join(counts) or "none changed"


class RunRecord(VersionedRecord):
    classes: tuple[str, ...]
    folds: tuple[int, ...]
    fingerprint: str
    encoding: Encoding
    # None accepts both modes. Not part of `encoding`, which must equal that of an older run on resume.
    color_mode: ColorMode | None = None
    layout: Layout
    description: Description | None = None  # None for a run that started before format 3.
    selection: Selection
    steered: tuple[str, ...]  # Members that a search proposed or kept after seeing labels.
    settings: dict[str, Any]
    versions: dict[str, str]
    timing: Timing | None = None  # Measured only when a search is given --max-ms or --distill.
    grouping: Grouping | None = None  # None for a run that started in format 1.
    updates: tuple[Update, ...] = ()
    guidance: Guidance | None = None
    data: str | None = None  # The absolute path of the training data, in which `explain` looks for it.


def find_pending_update(directory: Path) -> Path | None:
    """Return the complete, updated run whose files were being copied to `directory`, if there is one."""
    return directory / UPDATE_DIRECTORY if (directory / UPDATE_DIRECTORY / ENSEMBLE_FILE).exists() else None


def read_run_record(directory: Path) -> RunRecord:
    if not (directory / RUN_FILE).is_file():
        raise InputError(
            f"{directory} has no run.json, so it is not a run directory or bundle. Check the path."
        )
    return RunRecord.read(directory / RUN_FILE)
