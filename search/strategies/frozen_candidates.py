"""The candidates of a frozen portfolio entry: its view of the data, at each resolution that suits them."""

import math

from search.config.settings import Settings
from search.config.space import Space
from search.storage.backbone_store import BackboneStore
from search.strategies.default_space import get_named_sizes
from search.strategies.portfolio import FrozenEntry
from tasks.backbones.names import STATISTICS_BACKBONE
from tasks.backbones.pretrained import has_stages
from tasks.data.dataset import Dataset
from tasks.data.resize import Shape
from tasks.recipe import Candidate, Recipe

_DECODED_SIZES = 32, 64, 128, 160, 224, 448  # Few, so that candidates share them.
_USUAL_MAX_SIZE = 224
_MAX_UPSAMPLING = 3
_MAX_SAMPLES_FOR_ALL_HEADS = 10_000  # Beyond it, each head takes about as long as a small backbone.
_ADAPTER_BATCH_SIZE = 16
_PROBE_BACKBONE = "dinov2"  # Its plain linear probe is a baseline.


def list_frozen_candidates(
    entry: FrozenEntry,
    colorization: str,
    seed: int,
    dataset: Dataset,
    settings: Settings,
    backbone_store: BackboneStore,
) -> list[Candidate]:
    """Return the entry's candidate at each resolution, largest first."""
    recipe = Recipe(
        frozen=True,
        refit=True,
        pooling="depths" if has_stages(entry.backbone) else "own",
        heads=_list_heads(entry, len(dataset.ids)),
        balance=1,
        turns=1,
        orientation=entry.orientation,
        zoom=entry.zoom,
    )
    candidates = []
    for shape, resolution in reversed(_list_inputs(entry, dataset.median_side, settings)):
        fields = shape._asdict() | {"resolution": None if resolution == shape.size else resolution}
        candidates.append(
            backbone_store.create_candidate(
                colorization, entry.backbone, recipe.model_copy(update=fields), seed
            )
        )
    return candidates


def add_adapters(candidate: Candidate, step_count: int, space: Space, train_sample_count: int) -> Candidate:
    """Return a candidate that trains adapters for about `step_count` steps, and then fits its heads."""
    epochs = math.ceil(step_count * _ADAPTER_BATCH_SIZE / train_sample_count)
    recipe = Recipe(
        **candidate.recipe.model_dump(include={"size", "fit", "resolution", "pooling", "balance"}),
        adapter_rank=16,
        heads=("kernel_rbf", "kernel_outlier", "linear"),
        epochs=min(max(epochs, space.epochs[0]), space.epochs[1]),
        batch=_ADAPTER_BATCH_SIZE,
        head_rate=3e-4,
        turns=space.turns[0],
        mirror=space.mirror[0],
        test_poses=False,
        stretch=1.3,
        wobble=min(space.wobble[-1], 20),
        shift=space.shift[-1],
    )
    return candidate.model_copy(update={"recipe": recipe})


def _list_heads(entry: FrozenEntry, sample_count: int) -> tuple[str, ...]:
    if entry.backbone == STATISTICS_BACKBONE:
        return "kernel_rank", "extra_trees"
    if sample_count > _MAX_SAMPLES_FOR_ALL_HEADS:
        return ("kernel_rbf", "kernel_outlier") if has_stages(entry.backbone) else ("kernel_rbf",)
    heads = ["kernel_rbf", "kernel_linear"]
    if has_stages(entry.backbone):
        heads += ["kernel_final", "kernel_outlier"]
    if entry.backbone == _PROBE_BACKBONE and entry.is_plain:
        heads.append("probe")
    return tuple(heads)


def _list_inputs(entry: FrozenEntry, median_side: int, settings: Settings) -> list[tuple[Shape, int]]:
    """Return the shapes to decode and the resolutions to resample them to, in ascending order.

    Images are squashed by default, because padding spends part of a forward pass on empty margins.
    """
    fit = settings.recipe.get("fit", "squash")
    is_high_resolution = entry.sizes[0] > _USUAL_MAX_SIZE
    if named_sizes := get_named_sizes(settings):
        return [] if is_high_resolution else [(Shape(size, fit), size) for size in sorted(named_sizes)]
    if entry.backbone == STATISTICS_BACKBONE:  # Upsampling adds nothing to statistics.
        return [
            (Shape(size, fit), size)
            for size in entry.sizes
            if size < 2 * median_side or size == entry.sizes[0]
        ]
    max_resolution = (
        1.1 * median_side if is_high_resolution else max(_MAX_UPSAMPLING * median_side, entry.sizes[0])
    )
    inputs = []
    for resolution in entry.sizes:
        if resolution <= max_resolution:
            max_size = _DECODED_SIZES[-1] if is_high_resolution else _USUAL_MAX_SIZE
            side = min(median_side, 2 * resolution * entry.zoom, max_size)
            inputs.append((Shape(next(size for size in _DECODED_SIZES if size >= side), fit), resolution))
    return inputs
