"""Defaults of the search space, chosen for the data and the hardware without reading a label."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ensemble.arrays import Floats
from search.config.settings import Settings
from search.config.space import Space
from tasks.data.dataset import Dataset
from tasks.runtime.cuda_support import find_cuda_problem
from tasks.runtime.resources import get_core_count

DEFAULT_BUDGET = 600.0
LARGE_BUDGET_CORE_SECONDS = 3600  # From this budget on, large networks can pay off on a CPU.
MAX_ORIENTATION_BIAS = 0.1  # Random orientation gives 0, and handwritten digits about 0.5.
BACKBONES = ("resnet18", "dinov2", "mobilenetv2", "convnext")
LARGE_BACKBONES = ("resnet50", "dinov2_base")
COLORIZATIONS = {
    "image": ("rgb",),
    "channels": ("channels",),
    "lights": ("normals", "percentile", "hsvpp", "means", "gaussian", "triples"),
}


def may_have_gpus(settings: Settings) -> bool:
    return settings.gpus_per_trial != 0 and (bool(settings.address) or not find_cuda_problem())


def count_core_seconds(settings: Settings) -> float:
    """Return the budget summed over the cores. GPUs and clusters count as large, whatever the budget."""
    core_seconds = (settings.budget or DEFAULT_BUDGET) * get_core_count()
    return max(core_seconds, LARGE_BUDGET_CORE_SECONDS) if may_have_gpus(settings) else core_seconds


def has_large_budget(settings: Settings) -> bool:
    return count_core_seconds(settings) >= LARGE_BUDGET_CORE_SECONDS


def list_frozen_colorizations(settings: Settings, dataset: Dataset) -> Sequence[str]:
    """Return the colorizations of frozen candidates. The first three are those of the main backbones."""
    kind = dataset.encoding.kind
    band_count = dataset.encoding.channels
    if settings.space.colorizations or kind == "lights":
        return settings.space.colorizations or COLORIZATIONS[kind]
    plain = COLORIZATIONS[kind] * 3
    if kind == "image" and dataset.color_mode == "grey":
        return *plain, "foreground", "local_contrast"
    if kind == "image":
        return *plain, "foreground", "local_contrast", "bands_2", "stain_separation", "percentile", "bands_1"
    if band_count <= 3:
        return *plain, "local_contrast", *(f"bands_{number}" for number in range(1, band_count + 1))
    # Triples of nine evenly spaced bands: distant ones as the columns, and adjacent ones as the rows.
    numbers = np.linspace(1, band_count, 9).round().astype(int).reshape(3, 3)
    triples = ["bands_{}_{}_{}".format(*reversed(triple)) for triple in (*numbers, *numbers.T)]
    return "channels", "spectral_cosines", *triples, "local_contrast"


def get_named_sizes(settings: Settings) -> tuple[int, ...]:
    """Return the input sizes that the user has set, if any."""
    fixed = settings.size or settings.recipe.get("size")
    return (fixed,) if fixed else settings.space.sizes


def resolve_sizes(settings: Settings, side: int) -> tuple[int, ...]:
    """Return the input sizes of tuned candidates."""
    largest = min(max(64, 1.25 * side), 224 if has_large_budget(settings) else 96)
    smallest = 32 if side <= 32 else 48
    return get_named_sizes(settings) or tuple(
        size for size in (32, 48, 64, 96, 128, 224) if smallest <= size <= largest
    )


def resolve_search_space(settings: Settings, dataset: Dataset) -> Space:
    assert dataset.thumbnails is not None
    images = dataset.encoding.scale_pixels(dataset.thumbnails[:500]).mean(1)
    can_rotate = _measure_orientation_bias(images, np.rot90(images, axes=(1, 2))) < MAX_ORIENTATION_BIAS
    can_mirror = _measure_orientation_bias(images, images[..., ::-1]) < MAX_ORIENTATION_BIAS
    defaults: dict[str, Any] = {
        "colorizations": COLORIZATIONS[dataset.encoding.kind],
        "backbones": BACKBONES + LARGE_BACKBONES if has_large_budget(settings) else BACKBONES,
        "turns": (4, 1) if can_rotate else (1,),
        "mirror": (False, True) if can_mirror else (False,),
        "wobble": (0.0, 45.0) if can_rotate else (0.0, 10.0),
    }
    resolved = {name: getattr(settings.space, name) or default for name, default in defaults.items()}
    resolved["sizes"] = resolve_sizes(settings, dataset.median_side)
    if fixed := settings.epochs or settings.recipe.get("epochs"):
        resolved["epochs"] = fixed, fixed
    return settings.space.model_copy(update=resolved)


def _measure_orientation_bias(images: Floats, transformed: Floats) -> float:
    """Return the fraction of the change that all images have in common: near 0 unless they are aligned."""
    change = images - transformed
    common = np.square(change.mean(0)).sum() / max(np.square(change).mean(0).sum(), 1e-9)
    return float(common - 1 / len(images))
