"""Grid search over colorization × backbone × recipe × seed × fold, which runs only the missing trials."""

from collections import Counter, deque
from itertools import product
from typing import override

from search.config.settings import Settings
from search.jobs import Job, create_jobs
from search.storage.backbone_store import BackboneStore
from search.storage.run_directory import RunDirectory
from search.strategies.base import SHUTDOWN_SECONDS, Clock, SearchStrategy, Status
from tasks.colorizations.builtin import DEFAULT_COLORIZATIONS, check_colorization
from tasks.data.resize import Shape
from tasks.heads import check_heads
from tasks.recipe import Candidate


class GridSearch(SearchStrategy):
    default_fold_count = 4
    queue_length = 1

    def __init__(
        self,
        settings: Settings,
        backbone_store: BackboneStore,
        run_directory: RunDirectory,
        clock: Clock,
        test_sample_count: int = 0,
    ) -> None:
        super().__init__(settings, backbone_store, run_directory, clock, test_sample_count)
        self.candidates = self._list_candidates()
        folds = list(run_directory.record.folds)
        self.job_count = sum(len(create_jobs(candidate, folds)) for candidate in self.candidates)
        self._queue = deque(
            job
            for candidate in self.candidates
            for job in create_jobs(candidate, run_directory.list_missing_folds(candidate))
        )
        self._disk_bytes = self._measure_networks()
        self._completed_trial_count = 0
        self._trial_count = sum(len(job.folds) for job in self._queue)
        self._failure_causes: dict[Candidate, str] = {}

    def _list_candidates(self) -> list[Candidate]:
        settings = self.settings
        encoding = self.backbone_store.dataset.encoding
        colorizations = settings.colorizations or (DEFAULT_COLORIZATIONS[encoding.kind],)
        backbones = settings.backbones or ("resnet18",)
        for name in colorizations:
            check_colorization(name, encoding.channels)
        for member_counts in settings.ensembles.values():
            for name in member_counts:
                check_colorization(name, 3 if name == "rgb" else encoding.channels)
        recipes = dict.fromkeys(settings.get_named_recipes(self.backbone_store.median_side).values())
        check_heads(head for recipe in recipes for head in recipe.heads)
        self.backbone_store.load_weights(backbones, settings.weights)
        # The backbone and the recipe vary slowest, so that a worker can reuse its trainer.
        return [
            self.backbone_store.create_candidate(colorization, backbone, recipe, seed)
            for backbone, recipe, colorization, seed in product(
                backbones,
                recipes,
                colorizations,
                range(settings.seed, settings.seed + settings.seeds),
            )
        ]

    def _measure_networks(self) -> int:
        """Return the bytes of all queued weights. Building each network also validates its recipe."""
        architectures = [(job.candidate.backbone, job.candidate.recipe) for job in self._queue]
        examples = dict(zip(architectures, (job.candidate for job in self._queue), strict=True))
        total_bytes = 0
        for architecture, job_count in Counter(architectures).items():
            candidate = examples[architecture]
            network = self.backbone_store.build_network(
                candidate, self.backbone_store.dataset.encoding.channels
            )
            half_precision_bytes = 2 * sum(parameter.numel() for parameter in network.parameters())
            total_bytes += half_precision_bytes * (1 if candidate.recipe.frozen else job_count)
        return total_bytes

    @staticmethod
    @override
    def list_shapes(settings: Settings, side: int, sample_count: int) -> set[Shape]:
        return {recipe.shape for recipe in settings.get_named_recipes(side).values()}

    @override
    def has_work(self, startup_seconds: float = 0) -> bool:
        return bool(self._queue)

    @override
    def estimate_disk_bytes(self) -> int:
        return self._disk_bytes

    @override
    def ask(self) -> Job | None:
        return self._queue.popleft() if self._queue else None

    @override
    def tell_completed(self, job: Job, seconds: float) -> None:
        self._completed_trial_count += len(job.folds)

    @override
    def tell_failed(self, job: Job, cause: str) -> None:
        self._failure_causes[job.candidate] = cause
        self._trial_count -= len(job.folds)

    @override
    def is_past_deadline(self) -> bool:
        return self.settings.budget is not None and self.clock() > self.settings.budget - SHUTDOWN_SECONDS

    @override
    def get_status(self) -> Status:
        description = f"{self._completed_trial_count} of {self._trial_count} trials"
        return Status(description, self._completed_trial_count, self._trial_count)

    @override
    def list_incomplete_work(self) -> list[str]:
        default_cause = "the run ended first; the same command continues it"
        return [
            f"{candidate.name} is missing: {self._failure_causes.get(candidate, default_cause)}"
            for candidate in self.candidates
            if self.run_directory.list_missing_folds(candidate)
        ]
