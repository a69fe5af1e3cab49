"""The model of ensemble.json: the selected members, their fusion parameters and their scores."""

from collections.abc import Iterable
from functools import partial
from math import fsum, isclose
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError

from ensemble.artifacts.member_names import parse_member_name
from ensemble.config import Baseline, Method, MetricName, Selection
from tasks.io.atomic import write_atomic
from tasks.runtime.errors import InputError
from tasks.runtime.messages import logger

FORMAT = 3


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Member(_Record):
    name: str
    weight: PositiveFloat
    temperature: PositiveFloat


def get_candidate_name(member: str) -> str:
    """Return the candidate's name from a member name of the form CANDIDATE-HEAD."""
    return parse_member_name(member).candidate


class Timing(_Record):
    """Each candidate's latency on `device` in milliseconds per sample, over all folds and orientations."""

    device: str
    ms: dict[str, PositiveFloat]

    def sum_latency_ms(self, members: Iterable[Member]) -> float | None:
        """Return the total latency of the members' candidates, or None if any is not measured."""
        candidates = {get_candidate_name(member.name) for member in members}
        return round(fsum(self.ms[name] for name in candidates), 9) if candidates <= self.ms.keys() else None


class Estimate(_Record):
    """A score on samples that were not used for selection, with its 95% interval."""

    score: float
    low: float
    high: float


# The cells of a confusion matrix that are not zero: the true class, the predicted class and the count.
type Confusion = tuple[tuple[str, str, int], ...]


class Validation(_Record):
    """The ensemble's out-of-fold predictions, as far as prediction sets and proportions need them."""

    confusion: Confusion
    unit_count: PositiveInt  # The groups, or else the samples, that `confusion` counts.
    label_probabilities: tuple[float, ...]  # Evenly spaced order statistics.


class Rates(_Record):
    """The rates of the positive class. Each is None without samples on its side."""

    sensitivity: Estimate | None
    specificity: Estimate | None


class TestScore(_Record):
    __test__ = False  # Not a pytest class.

    score: float
    accuracy: float
    samples: int  # Or units, if the predictor has them.
    low: float | None = None  # The 95% interval of `score`. Format 1 has none.
    high: float | None = None
    confusion: Confusion = ()
    auc: Estimate | None = None  # Of the positive class, or of two classes.
    rates: Rates | None = None


class VersionedRecord(_Record):
    """A JSON file with a format version."""

    format: int = FORMAT

    @classmethod
    def read(cls, path: Path) -> Self:
        content = path.read_bytes()
        try:
            if (version := VersionedRecord.model_validate_json(content).format) > FORMAT:
                raise InputError(
                    f"{path} has format {version}, which is newer than this version reads ({FORMAT}). "
                    "Upgrade ensemble-search."
                )
            return cls.model_validate_json(content)
        except ValidationError as error:
            first_error = error.errors()[0]
            location = ".".join(map(str, first_error["loc"])) or "the file"
            raise InputError(
                f"{path} is damaged. In {location}: {first_error['msg']}. Restore or remove it."
            ) from None


class Fusion(VersionedRecord):
    """The parameters required to fuse the members' logits and to score the predictions."""

    classes: tuple[str, ...]
    metric: MetricName
    members: tuple[Member, ...]
    calibration: PositiveFloat
    unscored: tuple[str, ...] = ()
    order: tuple[str, ...] = ()
    unit: str | None = None
    positive: str | None = None
    threshold: float | None = None  # `positive` is predicted from this probability on.

    @property
    def row_noun(self) -> str:
        """Return the noun for what gets one prediction."""
        return "unit" if self.unit else "sample"

    def is_equivalent(self, other: Fusion) -> bool:
        """Return whether both score any data equally. Fitted parameters may differ by rounding."""

        def get_exact_fields(ensemble: Fusion) -> tuple[object, ...]:
            weights = [(member.name, member.weight) for member in ensemble.members]
            settings = ensemble.metric, ensemble.unscored, ensemble.order, ensemble.unit, ensemble.positive
            return ensemble.classes, settings, weights

        def get_fitted_values(ensemble: Fusion) -> list[float]:
            temperatures = [member.temperature for member in ensemble.members]
            # Near 1, only the complement of a threshold tells two apart.
            threshold = (
                [-1, -1] if ensemble.threshold is None else [ensemble.threshold, 1 - ensemble.threshold]
            )
            return [ensemble.calibration, *temperatures, *threshold]

        return get_exact_fields(self) == get_exact_fields(other) and all(
            map(
                partial(isclose, rel_tol=1e-4), get_fitted_values(self), get_fitted_values(other), strict=True
            )
        )


class TestedFusion(Fusion):
    """A predictor with its results on --test data, if there were any."""

    __test__ = False  # Not a pytest class.

    test: TestScore | None = None
    # The test samples that are not scored: copies of training images, and others of training groups.
    test_copies: int = 0
    test_group_members: int = 0
    test_lacks_groups: bool = False  # Although the training data has some, so no overlap could be found.

    @property
    def has_test_results(self) -> bool:
        return bool(self.test or self.test_copies or self.test_group_members)


class Ensemble(TestedFusion):
    """A selected ensemble and its scores.

    `lead` is the estimate's improvement over the best single member, on the same samples.
    """

    method: Method
    selection_score: float
    estimate: Estimate
    mean_q: float | None
    baselines: dict[Baseline, Estimate]
    lead: Estimate | None = None
    steered: int = 0  # Number of members excluded from the estimate.
    ms: float | None = None  # Latency per sample, if it was measured.
    max_ms: float | None = None
    max_members: int | None = None
    probe: Estimate | None = None  # Of a plain linear probe, if the pool has one.
    fold_scores: tuple[float, ...] = ()  # The estimate on each fold alone.
    validation: Validation | None = None
    sensitivity: float | None = None  # The targets, of which one gives `threshold`.
    specificity: float | None = None
    rates: Rates | None = None  # Cross-validated.

    @property
    def selection(self) -> Selection:
        return Selection(**{name: getattr(self, name) for name in Selection.model_fields})


class Student(TestedFusion):
    """A network distilled from `teacher`. It is trained on every sample, so it has no estimate."""

    method: Literal["distilled"] = "distilled"
    teacher: Fusion
    ms: float


class _MethodHeader(VersionedRecord):
    method: str = ""


def read_ensemble(path: Path) -> Ensemble | Student:
    return (Student if _MethodHeader.read(path).method == "distilled" else Ensemble).read(path)


def write_ensemble(path: Path, ensemble: Fusion) -> None:
    write_atomic(path, ensemble.model_dump_json(indent=2) + "\n")


def copy_test_results(previous: Ensemble | Student, ensemble: Ensemble) -> Ensemble:
    """Return `ensemble` with the test score of `previous`, and its counts of excluded test samples."""
    return ensemble.model_copy(update={name: value for name, value in previous if name.startswith("test")})


def carry_over_test_score(previous: Ensemble | Student, ensemble: Ensemble) -> Ensemble:
    """Return `ensemble`, with the test score of `previous` if their predictions and scoring are equal."""
    if ensemble.is_equivalent(previous):
        return copy_test_results(previous, ensemble)
    if previous.test:
        logger.info("The earlier test score does not apply. Run the search with --test again for a new one.")
    return ensemble
