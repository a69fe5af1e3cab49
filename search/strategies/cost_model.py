"""Estimating job durations from a brief timing in the driver, corrected by the jobs that have run."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Sequence

import torch

from ensemble.report.label_errors import EXPLAINED_ERROR_COUNT
from ensemble.report.matrices import MAX_CLASSES
from search.jobs import Allocation, ExtractJob, FineTuneJob, FitHeadsJob, Job
from search.storage.backbone_store import BackboneStore
from search.strategies.probe import Probe, time_forward_pass
from tasks.backbones.names import STATISTICS_BACKBONE
from tasks.colorizations.builtin import COLORIZATIONS
from tasks.data.dataset import Dataset
from tasks.heads import estimate_fit_seconds
from tasks.models.network import BATCH_PIXEL_COUNTS
from tasks.recipe import Candidate, Recipe
from tasks.runtime.device import supports_bfloat16
from tasks.runtime.resources import get_core_count

MAX_PROBE_THREADS = 4
MIN_REFINED_SECONDS = 60.0  # Of a whole extraction. Timing it takes about 2% of that.
REFINEMENT_BATCH_SECONDS = 0.2
PREPARATION_SECONDS = 2e-3  # To decode, colorize and store one sample.
TRAINING_PASSES = 3.5  # A training step costs about this many forward passes.
ADAPTER_TRAINING_FRACTION = 0.8  # Of that, since the weights need no gradient.
FULL_PRECISION_FACTOR = 3.0  # The cost of float32 in prediction, where trials use bfloat16.
CPU_OVERHEAD_SECONDS = 0.5  # To build a network and store it.
GPU_TRAINING_OVERHEAD_SECONDS = 3.0  # The same, and to select kernels and capture a graph.
GPU_SPEEDUP = 50  # A low guess, for the first jobs only.
TEST_HEADS_FRACTION = 0.1  # Applying heads to the test data, relative to fitting them.
MAX_SELECTED_CANDIDATES = 20  # A long search keeps only some of its candidates.

# The time of a frozen forward pass: measured on a CPU for the first three, and else from operation counts.
RELATIVE_COSTS = {
    "dinov2": 1.0, "convnext": 0.82, "resnet18": 0.36,
    "dinov2_base": 3.8, "clip": 0.8, "efficientnetv2": 0.6,
}  # fmt: skip

SHARDS_PER_SLOT = 4
MIN_SHARD_SECONDS = 1.0
MAX_SHARD_SECONDS = 8.0
DRIVER_SECONDS_PER_JOB = 0.06  # Twice the time to send a shard and store its features.
MAX_SHARD_BYTES = 2**26  # Of its pixels.


type ProbeKey = tuple[str, int, str, bool]


class CostModel:
    """Durations are wall times of one job with `allocation`. Only the number of test samples enters them."""

    def __init__(
        self,
        backbone_store: BackboneStore,
        dataset: Dataset,
        fold_count: int,
        test_sample_count: int = 0,
        *,
        on_gpu: bool = False,
    ) -> None:
        self.fold_count = fold_count
        self.allocation = Allocation(1, on_gpu, 1 if on_gpu else get_core_count())  # Until an executor runs.
        self._backbone_store = backbone_store
        self._dataset = dataset
        self._sample_count = len(dataset.ids)
        self._test_sample_count = test_sample_count
        self._has_measured_jobs = False
        self._probes: dict[ProbeKey, Probe] = {}
        # The latest ratios of measured to probed duration, by similarity key.
        self._corrections: dict[tuple[object, ...], deque[float]] = defaultdict(lambda: deque(maxlen=5))

    def get_default_rate(self, backbone: str, drop_stages: int) -> float:
        return self.probe_backbone(backbone, Recipe(drop_stages=drop_stages)).default_rate

    def probe_backbone(self, backbone: str, recipe: Recipe) -> Probe:
        """Return the duration of a forward pass on one core, measured once for each architecture."""
        key = _get_probe_key(backbone, recipe)
        if key not in self._probes and recipe.frozen and (guess := self.guess_probe(backbone)):
            self._probes[key] = guess
        if key not in self._probes:
            self._probes[key] = time_forward_pass(
                self._backbone_store, backbone, recipe, self._count_probe_threads()
            )
        return self._probes[key]

    def guess_probe(self, backbone: str) -> Probe | None:
        """Scale the probe of another frozen backbone, so that one that cannot fit is never loaded."""
        for (reference, _, _, is_frozen), probe in self._probes.items():
            if is_frozen and {reference, backbone} <= RELATIVE_COSTS.keys():
                ratio = RELATIVE_COSTS[backbone] / RELATIVE_COSTS[reference]
                return probe._replace(seconds_per_pixel=ratio * probe.seconds_per_pixel)
        return None

    def refine_estimate(self, candidate: Candidate) -> None:
        """Time a long extraction at its own size, since the time of a pixel is higher in small images."""
        job = ExtractJob(candidate, (0,))
        key = self._get_similarity_keys(job)[0]
        sample_seconds = self._estimate_probed_seconds(job)
        if (
            self.allocation.gpus
            or key in self._corrections
            or self._sample_count * sample_seconds < MIN_REFINED_SECONDS
        ):
            return
        recipe = candidate.recipe
        batch_size = math.ceil(REFINEMENT_BATCH_SECONDS / sample_seconds)
        probe = time_forward_pass(
            self._backbone_store, candidate.backbone, recipe, self._count_probe_threads(), batch_size
        )
        self._corrections[key].append(
            probe.seconds_per_pixel / self.probe_backbone(candidate.backbone, recipe).seconds_per_pixel
        )

    def _count_probe_threads(self) -> int:
        """Cores slow each other down. Once jobs are running, they supply that load."""
        return 1 if self._has_measured_jobs else min(get_core_count(), MAX_PROBE_THREADS)

    def estimate_job_seconds(self, job: Job) -> float:
        return self._get_overhead_seconds(job) + self._get_correction(job) * self._estimate_probed_seconds(
            job
        )

    def estimate_candidate_seconds(self, candidate: Candidate) -> float:
        """Return the sum over all jobs of `candidate`."""
        if not candidate.recipe.frozen:
            return self.fold_count * self.estimate_job_seconds(FineTuneJob(candidate, 0))
        sample_count = self._sample_count + self._test_sample_count * self._get_precision_factor()
        extraction_seconds = sample_count * self.estimate_job_seconds(ExtractJob(candidate, (0,)))
        return (
            CPU_OVERHEAD_SECONDS + extraction_seconds + self.estimate_job_seconds(FitHeadsJob(candidate, ()))
        )

    def estimate_final_seconds(self, candidates: Sequence[Candidate]) -> float:
        """Return the driver's time to load selected candidates, apply their heads and draw heat maps."""
        candidates = candidates[-MAX_SELECTED_CANDIDATES:]
        seconds = CPU_OVERHEAD_SECONDS * len(candidates)
        if not (frozen := [candidate for candidate in candidates if candidate.recipe.frozen]):
            return seconds
        if self._test_sample_count:
            fit_seconds = (self.estimate_job_seconds(FitHeadsJob(candidate, ())) for candidate in frozen)
            seconds += TEST_HEADS_FRACTION * sum(fit_seconds)
        # The report explains one frozen candidate. Each heat map takes about as long as two predictions.
        pass_count = 2 * (min(len(self._dataset.classes), MAX_CLASSES) + EXPLAINED_ERROR_COUNT)
        pass_seconds = statistics.fmean(
            self.estimate_job_seconds(ExtractJob(candidate, (0,))) for candidate in frozen
        )
        thread_count = 1 if self.allocation.gpus else min(get_core_count(), MAX_PROBE_THREADS)
        return seconds + pass_count * self._get_precision_factor() * pass_seconds / thread_count

    def estimate_prediction_rate(self, candidates: Sequence[Candidate]) -> float | None:
        """Return the samples a second on one GPU or this machine's cores, or None if no job was timed."""
        if not self._has_measured_jobs:
            return None
        seconds = sum(
            self.estimate_job_seconds(ExtractJob(candidate, (0,), is_test=True))
            * (1 if candidate.recipe.frozen else self.fold_count)
            for candidate in candidates
        )
        return (1 if self.allocation.gpus else get_core_count()) / seconds

    def choose_shard_size(self, candidate: Candidate, sample_count: int) -> int:
        """Return a multiple of the batch size, so that batches, and so features, do not depend on it."""
        recipe = candidate.recipe
        batch_size = max(
            1, BATCH_PIXEL_COUNTS["cuda" if self.allocation.gpus else "cpu"] // recipe.input_size**2
        )
        if sample_count <= batch_size or candidate.backbone not in self._backbone_store.pretrained:
            return batch_size
        slot_count = max(self.allocation.slot_count, 1)
        sample_seconds = self.estimate_job_seconds(ExtractJob(candidate, (0,)))
        seconds = min(sample_count * sample_seconds / (SHARDS_PER_SLOT * slot_count), MAX_SHARD_SECONDS)
        seconds = max(seconds, MIN_SHARD_SECONDS, DRIVER_SECONDS_PER_JOB * slot_count)
        encoding = self._dataset.encoding
        max_size = MAX_SHARD_BYTES / (encoding.channels * encoding.bits / 8 * recipe.size**2)
        return batch_size * max(1, int(min(seconds / sample_seconds, max_size) / batch_size))

    def record_duration(self, job: Job, seconds: float) -> None:
        if _get_probe_key(job.candidate.backbone, job.candidate.recipe) not in self._probes:
            return  # Nothing has asked for an estimate, as in a grid.
        if isinstance(job, ExtractJob) and seconds < MIN_SHARD_SECONDS / 2:
            return  # The remainder of an extraction is mostly overhead.
        ratio = max(seconds - self._get_overhead_seconds(job), seconds / 2) / self._estimate_probed_seconds(
            job
        )
        self._has_measured_jobs = True
        for key in self._get_similarity_keys(job):
            self._corrections[key].append(ratio)

    def _estimate_probed_seconds(self, job: Job) -> float:
        """Return the duration of a job's computation on one core of the driver."""
        recipe = job.candidate.recipe
        probe = self.probe_backbone(job.candidate.backbone, recipe)
        if isinstance(job, FitHeadsJob):
            return estimate_fit_seconds(
                recipe.heads, self._sample_count, probe.feature_count, self.fold_count
            )
        colorization = COLORIZATIONS[job.candidate.colorization]
        tta_count = (recipe.orientation_count if recipe.test_poses else 1) * colorization.test_views
        if isinstance(job, ExtractJob):
            pass_count = tta_count * len(job.rows) * (self._get_precision_factor() if job.is_test else 1)
        else:
            training_count = TRAINING_PASSES * recipe.epochs * (self.fold_count - 1)
            if recipe.adapter_rank:
                training_count *= ADAPTER_TRAINING_FRACTION
            scored_fold_count = 1 if recipe.heads == ("linear",) else self.fold_count
            pass_count = (
                (training_count + tta_count * scored_fold_count) * self._sample_count / self.fold_count
            )
            pass_count += tta_count * self._test_sample_count * self._get_precision_factor()
        view_count = self._dataset.encoding.channels if colorization.view_per_frame else 1
        return pass_count * view_count * recipe.input_size**2 * probe.seconds_per_pixel

    def _get_precision_factor(self) -> float:
        return FULL_PRECISION_FACTOR if self.allocation.gpus or supports_bfloat16(torch.device("cpu")) else 1

    def _get_overhead_seconds(self, job: Job) -> float:
        if isinstance(job, ExtractJob):
            return len(job.rows) * PREPARATION_SECONDS
        is_captured = self.allocation.gpus and isinstance(job, FineTuneJob)
        return GPU_TRAINING_OVERHEAD_SECONDS if is_captured else CPU_OVERHEAD_SECONDS

    def _get_correction(self, job: Job) -> float:
        """Return the ratio of measured to probed duration in the latest, most similar jobs."""
        on_gpu = self.allocation.gpus and not isinstance(job, FitHeadsJob)
        prior = 1 / GPU_SPEEDUP if on_gpu else 1.0
        if isinstance(job, FineTuneJob) and job.candidate.recipe.adapter_rank:
            prior = self._get_correction(ExtractJob(job.candidate, (0,)))
        narrowest_key, *wider_keys = self._get_similarity_keys(job)
        if narrowest_key in self._corrections:
            return statistics.median(self._corrections[narrowest_key])
        if ratios := next(filter(None, map(self._corrections.get, wider_keys)), None):
            # A small job leaves a GPU mostly idle, so it cannot show that a larger one will be slow.
            return min(statistics.median(ratios), prior if on_gpu else math.inf)
        return prior

    def _get_similarity_keys(self, job: Job) -> list[tuple[object, ...]]:
        """Return keys from narrow to wide. A backbone without weights says nothing about the others."""
        candidate = job.candidate
        has_weights = candidate.backbone != STATISTICS_BACKBONE
        recipe = candidate.recipe
        traits = (
            self.allocation.gpus > 0,
            job.kind,
            has_weights,
            candidate.backbone,
            recipe.drop_stages,
            recipe.input_size,
        )
        return [traits[:length] for length in (6, 5, 4, 3)]


def _get_probe_key(backbone: str, recipe: Recipe) -> ProbeKey:
    return backbone, recipe.drop_stages, recipe.pooling, recipe.frozen or bool(recipe.adapter_rank)
