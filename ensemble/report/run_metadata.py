"""Run metadata that the report requires in addition to the pool and the ensemble."""

import json
from pathlib import Path
from typing import Any

from pydantic import NonNegativeFloat

from ensemble.artifacts.paths import TIMES_FILE
from ensemble.artifacts.schema import VersionedRecord, get_candidate_name


def format_settings(settings: dict[str, Any]) -> dict[str, str]:
    """Return the settings as text, except those that had no effect or are specific to one machine."""
    is_grid = settings.get("colorizations") or settings.get("backbones")
    hidden = (
        "address",
        "patience",
        "images",
        "test_images",
        "allow_removal",
        "reproduce",
        "space" if is_grid else "seeds",
    )
    texts = {name: _format_value(value) for name, value in settings.items() if name not in hidden}
    return {name: text + " s" * (name == "budget") for name, text in texts.items() if text}


def _format_value(value: Any) -> str:
    match value:
        case None:
            return ""
        case list():
            return ", ".join(map(_format_value, value))
        case dict():
            pairs = ((name, _format_value(item), isinstance(item, dict)) for name, item in value.items())
            return "; ".join(
                f"{key}: ({text})" if is_nested else f"{key}: {text}"
                for key, text, is_nested in pairs
                if text
            )
    return value if isinstance(value, str) else json.dumps(value)


class CompletionTimes(VersionedRecord):
    """The model of times.json: the run time in seconds at which each candidate completed all folds."""

    completed_at: dict[str, NonNegativeFloat] = {}


def read_completion_times(directory: Path, members: tuple[str, ...]) -> list[float]:
    """Return each member's completion time in seconds.

    A killed run can lose the last entries, so a missing time defaults to the latest one.
    """
    path = directory / TIMES_FILE
    completed_at = CompletionTimes.read(path).completed_at if path.is_file() else {}
    latest = max(completed_at.values(), default=0)
    return [completed_at.get(get_candidate_name(member), latest) for member in members]
