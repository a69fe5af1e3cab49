"""The architecture and recipe of the student, chosen from the training data and the ensemble's members.

- Backbone: ResNet-18 without its last one or two stages, or the run's fastest if that cannot be downloaded.
- Size: one that the command has loaded, up to the largest member's.
- Colorization: that of the highest-weighted member, preferring one with a single view. On channel stacks,
  `channels` if any member uses it.
- Augmentation and class balance: those of the highest-weighted fine-tuned member. If all are frozen, quarter
  turns, unless the samples have a fixed orientation. The student predicts in one pose.
"""

import math
from collections import defaultdict
from itertools import product

from ensemble.artifacts.schema import Ensemble, get_candidate_name
from search.config.settings import Settings
from search.postprocessing.latency import LatencyProfiler
from search.storage.backbone_store import BackboneStore
from search.strategies.cost_model import TRAINING_PASSES
from search.strategies.default_space import resolve_search_space, resolve_sizes
from search.strategies.portfolio import BATCH_SIZE
from tasks.colorizations.builtin import COLORIZATIONS
from tasks.data.dataset import Dataset
from tasks.data.resize import Shape
from tasks.recipe import Candidate, Recipe
from tasks.runtime.errors import InputError
from tasks.runtime.messages import logger

_STUDENT_BACKBONE = "resnet18"
_DROP_STAGE_CHOICES = (2, 1)
_MIN_SPEEDUP = 10
_MAX_TRAINING_MS = 60_000
_TARGET_STEP_COUNT = 1000
MIN_EPOCHS = 3
MAX_EPOCHS = 60
_INHERITED_RECIPE_FIELDS = {"turns", "mirror", "wobble", "shift", "stretch", "balance"}


def design_student(
    teacher: Ensemble,
    trained_candidates: list[Candidate],
    settings: Settings,
    backbone_store: BackboneStore,
    profiler: LatencyProfiler,
) -> Candidate:
    """Return the largest student within the latency and training time limits, or else the smallest."""
    assert teacher.ms
    candidates_by_name = {candidate.name: candidate for candidate in trained_candidates}
    weights = defaultdict[Candidate, float](float)
    for member in teacher.members:
        weights[candidates_by_name[get_candidate_name(member.name)]] += member.weight
    members = sorted(weights, key=lambda candidate: -weights[candidate])

    dataset = profiler.dataset
    colorizations = [member.colorization for member in members]
    if dataset.encoding.kind == "channels" and "channels" in colorizations:
        colorization = "channels"  # Any other may discard information that this member uses.
    else:
        colorization = min(colorizations, key=_has_several_views)
    view_count = len(dataset.ids) * (
        dataset.encoding.channels if COLORIZATIONS[colorization].view_per_frame else 1
    )
    epochs = min(max(math.ceil(_TARGET_STEP_COUNT * BATCH_SIZE / view_count), MIN_EPOCHS), MAX_EPOCHS)
    # With an output for each orientation, no rotation or reflection can erase a class.
    recipe = Recipe(epochs=epochs, batch=BATCH_SIZE, pose_aware=True, test_poses=False)
    recipe = recipe.model_copy(update=_choose_augmentation(members, settings, dataset))
    backbone, drop_stage_choices = _choose_backbone(trained_candidates, backbone_store, profiler)
    max_size = max(member.recipe.size for member in members)
    shapes = {member.recipe.shape for member in members}
    if not settings.is_grid:
        shapes |= {
            Shape(size, "pad") for size in resolve_sizes(settings, dataset.median_side) if size <= max_size
        }
    student, *larger_students = (
        backbone_store.create_candidate(
            colorization,
            backbone,
            recipe.model_copy(update=shape._asdict() | {"drop_stages": drop_stages}),
            settings.seed,
        )
        for shape, drop_stages in product(sorted(shapes), drop_stage_choices)
    )
    max_ms = min(teacher.ms / _MIN_SPEEDUP, _MAX_TRAINING_MS / (TRAINING_PASSES * epochs * len(dataset.ids)))
    for candidate in larger_students:
        if profiler.measure_latency_ms(candidate, fold_count=1) > max_ms:
            break
        student = candidate
    return student


def _has_several_views(colorization: str) -> bool:
    return COLORIZATIONS[colorization].view_per_frame or COLORIZATIONS[colorization].test_views > 1


def _choose_augmentation(members: list[Candidate], settings: Settings, dataset: Dataset) -> dict[str, object]:
    """Return the augmentation of the fine-tuned member with the largest weight.

    Frozen members are trained without augmentation, so if all are frozen, use the default for the data.
    """
    if tuned := next((member for member in members if not member.recipe.frozen), None):
        return tuned.recipe.model_dump(include=_INHERITED_RECIPE_FIELDS)
    return {"turns": resolve_search_space(settings, dataset).turns[0]}


def _choose_backbone(
    trained_candidates: list[Candidate], backbone_store: BackboneStore, profiler: LatencyProfiler
) -> tuple[str, tuple[int, ...]]:
    """Return the backbone and its `drop_stages` choices. Offline, use the run's fastest backbone."""
    try:
        if _STUDENT_BACKBONE not in backbone_store.pretrained:
            backbone_store.load_weights((_STUDENT_BACKBONE,), {})
    except InputError:
        available = [
            candidate for candidate in trained_candidates if candidate.backbone in backbone_store.pretrained
        ]
        if not available:
            raise
        fastest = min(available, key=lambda candidate: profiler.measure_latency_ms(candidate, fold_count=1))
        logger.info(
            f"Note: {_STUDENT_BACKBONE} cannot be downloaded, so the student is a {fastest.backbone}."
        )
        return fastest.backbone, (fastest.recipe.drop_stages,)
    return _STUDENT_BACKBONE, _DROP_STAGE_CHOICES
