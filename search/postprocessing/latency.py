"""The prediction latency of candidates in milliseconds per sample, measured on this machine."""

import tempfile
import time
from collections.abc import Hashable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from ensemble.artifacts.schema import Timing
from search.storage.run_directory import RunDirectory
from tasks.backbones.pretrained import convert_to_half
from tasks.colorizations.builtin import COLORIZATIONS, colorize_dataset
from tasks.data.dataset import Dataset
from tasks.inference.fold_models import FoldModels
from tasks.io.atomic import write_atomic
from tasks.models.checkpoint import get_trial_weights_path, serialize_checkpoint
from tasks.models.network import BATCH_PIXEL_COUNTS, Network
from tasks.recipe import BACKBONE_FIELDS, Candidate
from tasks.runtime.messages import logger
from tasks.runtime.resources import get_core_count
from tasks.runtime.text import format_count

_REPEAT_COUNT = 3  # The minimum is used, so the first repeat serves as a warm-up.


class LatencyProfiler:
    """Times each architecture once, in one orientation. Folds and orientations repeat that work."""

    def __init__(self, dataset: Dataset, device: torch.device) -> None:
        self.dataset = dataset
        self.device = device
        self._pass_ms: dict[Hashable, float] = {}

    @property
    def device_name(self) -> str:
        is_cpu = self.device.type == "cpu"
        return (
            format_count(get_core_count(), "CPU core") if is_cpu else torch.cuda.get_device_name(self.device)
        )

    def measure_latency_ms(self, candidate: Candidate, fold_count: int) -> float:
        """Return the ms per sample, to three significant digits so that a printed value is a valid limit."""
        if (key := self._get_architecture_key(candidate)) not in self._pass_ms:
            self._pass_ms[key] = self._measure_pass_ms(candidate)
        return float(f"{self._pass_ms[key] * _count_forward_passes(candidate, fold_count):.3g}")

    def restore_latency(self, candidate: Candidate, fold_count: int, ms: float) -> None:
        """Cache a latency from an earlier command, so that equal architectures get equal values."""
        self._pass_ms[self._get_architecture_key(candidate)] = ms / _count_forward_passes(
            candidate, fold_count
        )

    def _get_architecture_key(self, candidate: Candidate) -> Hashable:
        layers = candidate.recipe.model_dump_json(include={*BACKBONE_FIELDS, "neck"})
        render = COLORIZATIONS[candidate.colorization].show
        return candidate.backbone, layers, render, self._colorize_sample(candidate).shape

    def _colorize_sample(self, candidate: Candidate) -> NDArray[np.generic]:
        stacks = self.dataset.read_stacks(candidate.recipe.shape, np.arange(1))
        return colorize_dataset(candidate.colorization, stacks, self.dataset.encoding)

    def _measure_pass_ms(self, candidate: Candidate) -> float:
        sample = self._colorize_sample(candidate)
        is_cpu = self.device.type == "cpu"
        models = _create_dummy_models(candidate, sample.shape[1], len(self.dataset.classes))
        models.load_models(sample.shape[1])[0].network.to(self.device)  # So that no transfer is timed.
        # Prediction runs one batch on each core. CPU time excludes the time used by other processes.
        clock = time.process_time if is_cpu else time.perf_counter
        thread_count = get_core_count() if is_cpu else 1
        batch = sample.repeat(
            thread_count * max(1, BATCH_PIXEL_COUNTS[self.device.type] // candidate.recipe.input_size**2), 0
        )

        def measure_seconds() -> float:
            start_time = clock()
            models.compute_outputs(batch, ["linear"], self.device)
            return (clock() - start_time) / thread_count

        return 1000 * min(measure_seconds() for _ in range(_REPEAT_COUNT)) / len(batch)


def _create_dummy_models(candidate: Candidate, channel_count: int, class_count: int) -> FoldModels:
    """Return one untrained model in one orientation, loaded from a file as a trained one is."""
    changes = {"test_poses": False, "frozen": False, "refit": False, "heads": ("linear",)}
    recipe = candidate.recipe.model_copy(update=changes)
    dummy = candidate.model_copy(update={"recipe": recipe})
    with torch.random.fork_rng(devices=[]):  # The random weights must not advance the caller's generator.
        weights = convert_to_half(Network(dummy, channel_count, class_count, None).state_dict())
    with tempfile.TemporaryDirectory() as temp_directory:
        write_atomic(
            get_trial_weights_path(Path(temp_directory), dummy.name, 0), serialize_checkpoint(dummy, weights)
        )
        models = FoldModels(Path(temp_directory), dummy.name, [0], class_count)
        models.load_models(channel_count)
    return models


def _count_forward_passes(candidate: Candidate, folds: int) -> int:
    """Return the backbone passes per sample. The fold models of a frozen candidate share one backbone."""
    recipe = candidate.recipe
    return (recipe.orientation_count if recipe.test_poses else 1) * (1 if recipe.frozen else folds)


def record_latencies(run_directory: RunDirectory, profiler: LatencyProfiler) -> None:
    """Store the latency of every complete candidate in run.json.

    Stored values are kept, so that a rerun selects the same ensemble. All are measured again only when
    candidates are added on another device, since latencies from two devices cannot be summed.
    """
    candidates = run_directory.list_complete_candidates()
    fold_count = len(run_directory.record.folds)
    stored_timing = run_directory.record.timing
    if stored_timing and all(candidate.name in stored_timing.ms for candidate in candidates):
        return
    known_ms = stored_timing.ms if stored_timing and stored_timing.device == profiler.device_name else {}
    for candidate in candidates:
        if candidate.name in known_ms:
            profiler.restore_latency(candidate, fold_count, known_ms[candidate.name])
    logger.info(f"Timing prediction on {profiler.device_name}")
    measured_ms = {
        candidate.name: profiler.measure_latency_ms(candidate, fold_count)
        for candidate in candidates
        if candidate.name not in known_ms
    }
    run_directory.update_record(timing=Timing(device=profiler.device_name, ms=known_ms | measured_ms))
