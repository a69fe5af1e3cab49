"""Estimating job durations from a brief timing in the driver, corrected by the jobs that have run."""

import math
import statistics
import time
from collections import defaultdict, deque
from itertools import chain
from typing import NamedTuple

import torch

from search.storage.backbone_store import BackboneStore
from tasks.colorizations.builtin import COLORIZATIONS
from tasks.kernel_heads import estimate_fit_flops
from tasks.recipe import Candidate, Recipe
from tasks.runtime.device import map_in_threads, supports_bfloat16
from tasks.runtime.resources import get_core_count

# The side in px and the batch size of a probe. Frozen candidates have the larger inputs.
TUNED_PROBE = 70, 12
FROZEN_PROBE = 112, 4
FROZEN_PROBE_SECONDS = 0.4  # The first job may take the whole budget, and a single pass is too noisy.
TRAINING_PASSES = 3.5  # A training step costs about this many forward passes.
FULL_PRECISION_FACTOR = 3.0  # The cost of float32 in prediction, where trials use bfloat16.
HEAD_FLOPS_PER_SECOND = 4e10  # Of one core. Heads are a small part of a job, so they are not probed.
CPU_OVERHEAD_SECONDS = 0.5  # To build a network and store it.
GPU_OVERHEAD_SECONDS = 3.0  # The same, and to select kernels and capture a graph.
GPU_SPEEDUP = 50  # A low guess, for the first jobs only.


class Probe(NamedTuple):
    seconds_per_pixel: float
    default_rate: float
    feature_count: int


class CostModel:
    def __init__(self, backbone_store: BackboneStore, fold_count: int, *, on_gpu: bool) -> None:
        self.fold_count = fold_count
        self.on_gpu = on_gpu
        self.thread_count = get_core_count()  # Of one job. Only frozen jobs scale with it.
        self._backbone_store = backbone_store
        self._probes: dict[tuple[object, ...], Probe] = {}
        # The latest ratios of measured to probed duration, by similarity key.
        self._corrections: dict[tuple[object, ...], deque[float]] = defaultdict(lambda: deque(maxlen=3))

    def get_default_rate(self, backbone: str, drop_stages: int) -> float:
        return self.probe_backbone(backbone, Recipe(drop_stages=drop_stages)).default_rate

    def probe_backbone(self, backbone: str, recipe: Recipe) -> Probe:
        """Return the duration of a forward pass on one core, measured once for each architecture."""
        key = backbone, recipe.drop_stages, recipe.pooling, recipe.frozen
        if key not in self._probes:
            self._probes[key] = self._time_forward_pass(backbone, recipe)
        return self._probes[key]

    def estimate_job_seconds(self, candidate: Candidate) -> float:
        """Return the estimated wall time of one job of `candidate`."""
        network_seconds = self._get_correction(candidate) * self._estimate_network_seconds(candidate)
        return self._estimate_overhead_seconds(candidate) + network_seconds

    def estimate_prediction_seconds(self, candidate: Candidate, sample_count: int) -> float:
        """Return the wall time for the driver to classify `sample_count` samples."""
        if not sample_count:
            return 0
        model_count = 1 if candidate.recipe.frozen else self.fold_count
        pass_count = count_tta_passes(candidate) * model_count * sample_count / self._sample_count
        if self.on_gpu or supports_bfloat16(torch.device("cpu")):
            pass_count *= FULL_PRECISION_FACTOR
        seconds = self._get_correction(candidate) * pass_count * self._estimate_pass_seconds(candidate)
        return CPU_OVERHEAD_SECONDS + seconds / (1 if self.on_gpu else get_core_count())

    def record_duration(self, candidate: Candidate, seconds: float) -> None:
        network_seconds = max(seconds - self._estimate_overhead_seconds(candidate), seconds / 2)
        ratio = network_seconds / self._estimate_network_seconds(candidate)
        for key in self._get_similarity_keys(candidate):
            self._corrections[key].append(ratio)

    @property
    def _sample_count(self) -> int:
        return len(self._backbone_store.dataset.ids)

    def _time_forward_pass(self, backbone: str, recipe: Recipe) -> Probe:
        size, batch_size = FROZEN_PROBE if recipe.frozen else TUNED_PROBE
        probe_recipe = Recipe(size=size, drop_stages=recipe.drop_stages, pooling=recipe.pooling, turns=1)
        candidate = self._backbone_store.create_candidate("rgb", backbone, probe_recipe, 0)
        (network,) = map_in_threads(lambda _: self._backbone_store.build_network(candidate, 3), [None])
        images = torch.zeros(batch_size, 3, size, size)

        def time_pass() -> float:
            started_at = time.thread_time()
            network.extract_features(images, torch.arange(batch_size))
            return max(time.thread_time() - started_at, 1e-3)

        def time_passes(_: int) -> list[float]:
            time_pass()  # Each thread's first pass selects kernels and allocates memory.
            durations = [time_pass()]
            while recipe.frozen and sum(durations) < FROZEN_PROBE_SECONDS:
                durations.append(time_pass())
            return durations

        # A frozen job occupies every core, and cores slow each other down.
        thread_count = get_core_count() if recipe.frozen else 1
        durations = chain(*map_in_threads(time_passes, range(thread_count), thread_count))
        seconds_per_pixel = statistics.median(durations) / images[:, 0].numel()
        return Probe(seconds_per_pixel, network.trunk.default_learning_rate, network.linear.in_features)

    def _estimate_pass_seconds(self, candidate: Candidate) -> float:
        """Return the probed duration of one forward pass over all samples, on one core."""
        frame_count = self._backbone_store.dataset.encoding.channels
        view_count = frame_count if COLORIZATIONS[candidate.colorization].view_per_frame else 1
        pixel_count = view_count * self._sample_count * candidate.recipe.input_size**2
        return pixel_count * self.probe_backbone(candidate.backbone, candidate.recipe).seconds_per_pixel

    def _estimate_network_seconds(self, candidate: Candidate) -> float:
        """Return the probed duration of one job's forward and backward passes."""
        pass_count: float = count_tta_passes(candidate)
        if not candidate.recipe.frozen:
            pass_count += TRAINING_PASSES * candidate.recipe.epochs * (self.fold_count - 1)
            pass_count /= self.fold_count
        elif not self.on_gpu:
            pass_count /= self.thread_count
        return pass_count * self._estimate_pass_seconds(candidate)

    def _estimate_overhead_seconds(self, candidate: Candidate) -> float:
        seconds = GPU_OVERHEAD_SECONDS if self.on_gpu else CPU_OVERHEAD_SECONDS
        if not candidate.recipe.frozen:
            return seconds
        feature_count = self.probe_backbone(candidate.backbone, candidate.recipe).feature_count
        fold_flops = estimate_fit_flops(
            self._sample_count * (self.fold_count - 1) // self.fold_count, feature_count
        )
        refit_flops = estimate_fit_flops(self._sample_count, feature_count)
        flops = max(refit_flops, (refit_flops + self.fold_count * fold_flops) / self.thread_count)
        return 2 * seconds + flops / HEAD_FLOPS_PER_SECOND

    def _get_correction(self, candidate: Candidate) -> float:
        """Return the ratio of measured to probed duration in the latest, most similar jobs."""
        prior = 1 / GPU_SPEEDUP if self.on_gpu else 1.0
        narrowest_key, *wider_keys = self._get_similarity_keys(candidate)
        if narrowest_key in self._corrections:
            return statistics.median(self._corrections[narrowest_key])
        if ratios := next(filter(None, map(self._corrections.get, wider_keys)), None):
            # A small job leaves a GPU mostly idle, so it cannot show that a larger one will be slow.
            return min(statistics.median(ratios), prior if self.on_gpu else math.inf)
        return prior

    def _get_similarity_keys(self, candidate: Candidate) -> list[tuple[object, ...]]:
        """Return keys from narrow to wide. On a CPU, frozen jobs say little about training."""
        recipe = candidate.recipe
        traits = self.on_gpu, recipe.frozen, candidate.backbone, recipe.drop_stages, recipe.input_size
        return [traits[:length] for length in ((5, 4, 3, 2, 1) if self.on_gpu else (4, 3, 2))]


def count_tta_passes(candidate: Candidate) -> int:
    """Return the number of forward passes that test-time augmentation makes for one image."""
    orientation_count = candidate.recipe.orientation_count if candidate.recipe.test_poses else 1
    return orientation_count * COLORIZATIONS[candidate.colorization].test_views
