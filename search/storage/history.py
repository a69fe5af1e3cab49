"""search.json: the candidates that a budgeted search has tried, and the time that it has used."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, model_validator

from ensemble.artifacts.schema import VersionedRecord
from tasks.io.atomic import write_atomic
from tasks.io.migrations import migrate_attempt
from tasks.recipe import Candidate


class Attempt(BaseModel):
    candidate: Candidate
    parameters: dict[str, Any]  # The candidate's point in the search space.
    portfolio_id: str | None
    is_adaptive: bool  # Whether labels influenced its proposal.
    state: Literal["screening", "accepted", "pruned", "failed"]
    trial_seconds: float  # Of one fold: estimated at first, then measured.
    value: float | None = None  # The objective that the sampler was told.
    completed_at: float | None = None  # Seconds into the search.

    @property
    def is_live(self) -> bool:
        return self.state in ("screening", "accepted")

    @model_validator(mode="before")
    @classmethod
    def _migrate_fields(cls, fields: Any) -> Any:
        return migrate_attempt(fields)


class History(VersionedRecord):
    spent: float = 0  # Seconds of the budget.
    attempts: list[Attempt] = []

    def find_attempt(self, candidate: Candidate) -> Attempt | None:
        return next((attempt for attempt in reversed(self.attempts) if attempt.candidate == candidate), None)


def write_history(path: Path, history: History) -> None:
    write_atomic(path, history.model_dump_json(indent=2) + "\n")
