"""A brief timing of a backbone in the driver."""

import statistics
import time
from itertools import chain
from typing import NamedTuple

import torch

from search.storage.backbone_store import BackboneStore
from tasks.recipe import BACKBONE_FIELDS, Recipe
from tasks.runtime.device import map_in_threads

# The side in px and the batch size of a probe. Frozen candidates have the larger inputs.
TUNED_PROBE = 70, 12
FROZEN_PROBE = 112, 4
FROZEN_PROBE_SECONDS = 0.4  # The first candidate may take the whole budget, and a single pass is too noisy.


class Probe(NamedTuple):
    seconds_per_pixel: float
    default_rate: float
    feature_count: int


def time_forward_pass(
    backbone_store: BackboneStore,
    backbone: str,
    recipe: Recipe,
    thread_count: int,
    batch_size: int | None = None,
) -> Probe:
    """Return the duration of a forward pass on one core, while `thread_count` cores run one.

    With `batch_size`, the images have the recipe's sizes, and otherwise a size that suits all recipes.
    """
    probe_recipe = Recipe(**recipe.model_dump(include=set(BACKBONE_FIELDS)), turns=1)
    if not batch_size:
        size, batch_size = FROZEN_PROBE if recipe.frozen else TUNED_PROBE
        probe_recipe = probe_recipe.model_copy(update={"size": size, "resolution": None})
    candidate = backbone_store.create_candidate("rgb", backbone, probe_recipe, 0)
    (network,) = map_in_threads(lambda _: backbone_store.build_network(candidate, 3), [None])
    images = torch.zeros(batch_size, 3, probe_recipe.size, probe_recipe.size)

    def time_pass() -> float:
        started_at = time.thread_time()
        network.extract_features(images, torch.arange(batch_size))
        return max(time.thread_time() - started_at, 1e-3)

    def time_passes(_: int) -> list[float]:
        time_pass()  # Each thread's first pass selects kernels and allocates memory.
        durations = [time_pass()]
        while recipe.frozen and sum(durations) < FROZEN_PROBE_SECONDS and len(durations) < 5:
            durations.append(time_pass())
        return durations

    durations = chain(*map_in_threads(time_passes, range(thread_count), thread_count))
    seconds_per_pixel = statistics.median(durations) / (batch_size * probe_recipe.input_size**2)
    return Probe(seconds_per_pixel, network.trunk.default_learning_rate, network.linear.in_features)
