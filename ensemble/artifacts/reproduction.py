"""The table [reproduce] of a settings file: the candidates of a selected ensemble, and their fusion."""

import hashlib
from collections.abc import Iterable

from pydantic import BaseModel, Field, PositiveFloat

from ensemble.artifacts.schema import Member
from ensemble.config import Selection
from tasks.recipe import Candidate


class Reproduction(BaseModel, frozen=True, extra="forbid"):
    fingerprint: str  # `members` and `calibration` apply only to a run with this `compute_run_fingerprint`.
    calibration: PositiveFloat
    pretrained: dict[str, str] = {}  # The digests of the downloaded weights, by `Candidate.weights_key`.
    members: tuple[Member, ...] = Field(min_length=1)
    candidates: tuple[Candidate, ...] = Field(min_length=1)


def compute_run_fingerprint(data_fingerprint: str, folds: Iterable[int], selection: Selection) -> str:
    """Return a digest of the pixels and labels, each sample's fold, and the settings of the selection."""
    settings = selection.remove_latency_limit().model_dump_json(exclude_defaults=True)
    return hashlib.sha256(f"{data_fingerprint}{list(map(int, folds))}{settings}".encode()).hexdigest()[:16]
