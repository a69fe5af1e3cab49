"""The shapes that frozen candidates are decoded at, and the candidates of a frozen portfolio entry."""

from search.config.settings import Settings
from search.storage.backbone_store import BackboneStore
from search.strategies.default_space import DEFAULT_BUDGET, get_named_sizes, has_large_budget, may_have_gpus
from search.strategies.portfolio import FrozenEntry
from tasks.data.resize import Shape
from tasks.pretrained import has_stages
from tasks.recipe import Candidate, Recipe
from tasks.runtime.resources import get_core_count

_DECODED_SIZES = 32, 64, 128, 160, 224
_HIGH_RESOLUTION_SIZE = 448
_MAX_UPSAMPLING = 3
_PROBE_BACKBONE = "dinov2"  # Its plain linear probe is a baseline.
# With less CPU time a sample than this, no backbone affords more than 128 px.
_MIN_CORE_SECONDS_FOR_LARGE_SHAPES = 0.025


def list_frozen_shapes(settings: Settings, median_side: int, sample_count: int) -> list[Shape]:
    """Return shapes in ascending order. A candidate resamples one to the resolution that fits its time.

    Images are squashed by default, because padding spends part of a forward pass on empty margins.
    """
    fit = settings.recipe.get("fit", "squash")
    if named_sizes := get_named_sizes(settings):
        return [Shape(size, fit) for size in sorted(named_sizes)]
    core_seconds = (settings.budget or DEFAULT_BUDGET) * get_core_count() / sample_count
    is_affordable = may_have_gpus(settings) or core_seconds >= _MIN_CORE_SECONDS_FOR_LARGE_SHAPES
    side = min(median_side, _DECODED_SIZES[-1] if is_affordable else 128)
    shapes = [Shape(next(size for size in _DECODED_SIZES if size >= side), fit)]
    if has_large_budget(settings) and is_affordable and median_side > 1.25 * _DECODED_SIZES[-1]:
        shapes.append(Shape(_HIGH_RESOLUTION_SIZE, fit))
    return shapes


def list_frozen_candidates(
    entry: FrozenEntry, colorization: str, seed: int, settings: Settings, backbone_store: BackboneStore
) -> list[Candidate]:
    """Return the entry's candidate at each resolution that suits the data, largest first."""
    median_side = backbone_store.median_side
    shapes = list_frozen_shapes(settings, median_side, len(backbone_store.dataset.ids))
    is_high_resolution = entry.sizes[0] > _DECODED_SIZES[-1]
    inputs: list[tuple[Shape, int | None]]
    if get_named_sizes(settings):
        inputs = [] if is_high_resolution else [(shape, None) for shape in shapes]
    elif is_high_resolution:
        inputs = [(shape, size) for shape in shapes[1:] for size in entry.sizes if size <= 1.1 * median_side]
    else:
        max_size = max(_MAX_UPSAMPLING * median_side, entry.sizes[0])
        inputs = [
            (shapes[0], None if size == shapes[0].size else size) for size in entry.sizes if size <= max_size
        ]
    heads = ["kernel_rbf", "kernel_linear"]
    if has_stages(entry.backbone):
        heads += ["kernel_final", "kernel_outlier"]
    if entry.backbone == _PROBE_BACKBONE:
        heads.append("probe")
    recipe = Recipe(
        frozen=True,
        refit=True,
        pooling="depths" if has_stages(entry.backbone) else "own",
        heads=tuple(heads),
        balance=1,
        turns=1,
    )
    return [
        backbone_store.create_candidate(
            colorization,
            entry.backbone,
            recipe.model_copy(update=shape._asdict() | {"resolution": resolution}),
            seed,
        )
        for shape, resolution in reversed(inputs)
    ]
