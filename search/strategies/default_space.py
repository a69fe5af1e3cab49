"""Defaults of the search space, chosen for the data and the hardware without reading a label."""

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


def has_large_budget(settings: Settings) -> bool:
    core_seconds = (settings.budget or DEFAULT_BUDGET) * get_core_count()
    return may_have_gpus(settings) or core_seconds >= LARGE_BUDGET_CORE_SECONDS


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
        "backbones": BACKBONES + LARGE_BACKBONES * has_large_budget(settings),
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
