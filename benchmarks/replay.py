"""The budgeted search on a simulated clock, without Ray, so that many searches can be compared."""

import heapq
from functools import cache
from itertools import count
from unittest.mock import patch

import numpy as np
from sklearn.linear_model import RidgeClassifier

from search.execution.recorder import Recorder
from search.execution.scheduler import schedule_jobs
from search.jobs import JobResult, Usage
from search.storage.backbone_store import BackboneStore
from search.storage.backend import Store
from search.storage.run_data import RunData
from search.storage.run_directory import RunDirectory
from search.strategies.budgeted import BudgetedSearch
from search.strategies.cost_model import CostModel, Probe
from tasks.data.dataset import Dataset
from tasks.data.folds import assign_folds
from tasks.data.resize import Shape
from tasks.formats.encoding import Encoding
from tasks.models.checkpoint import serialize_checkpoint
from tasks.training.trial import Trial

CORE_COUNT = 2
SECONDS_PER_PIXEL = 3e-7


class SimulatedExecutor:
    """`train(candidate, fold)` returns that trial's logits, or None if it diverges, and its seconds."""

    def __init__(self, train):
        self.train = train
        self.now = 0.0

    def list_nodes(self):
        return [{"CPU": CORE_COUNT, "memory": 2**40}]

    def share_input(self, value):
        return None

    share_plugins = share_input

    def run_jobs(self, source):
        running = []
        job_ids = map(str, count())
        while True:
            while request := source.request_job(job_id := next(job_ids)):
                source.on_job_start(job_id)
                result = self.simulate_job(request.job)
                heapq.heappush(running, (self.now + result.usage.seconds, job_id, result))
            if not running:
                return
            while self.now < running[0][0]:
                self.now = min(self.now + 0.5, running[0][0])
                if source.should_stop():
                    return
            _, job_id, result = heapq.heappop(running)
            source.on_job_complete(job_id, result)

    def simulate_job(self, job):
        candidate = job.candidate
        logits, seconds = zip(*(self.train(candidate, fold) for fold in job.folds), strict=True)
        if logits[0] is None:
            return JobResult([], Usage(sum(seconds)), divergence="diverged")
        weights = serialize_checkpoint(candidate, {})
        refit_weights = weights if candidate.recipe.refit else None
        trials = [
            Trial(fold, dict.fromkeys(candidate.recipe.heads, fold_logits), weights, refit_weights)
            for fold, fold_logits in zip(job.folds, logits, strict=True)
        ]
        return JobResult(trials, Usage(sum(seconds)))


def replay_search(
    path,
    dataset,
    folds,
    settings,
    train,
    configure=lambda strategy: None,
    median_side=32,
    test_sample_count=0,
):
    """Return the strategy after a simulated search. `configure` may alter it before the first job."""

    def load_no_weights(store, backbones, _):
        store.pretrained |= {backbone: {} for backbone in backbones}

    executor = SimulatedExecutor(train)
    with (
        patch.object(BackboneStore, "load_weights", load_no_weights),
        patch.object(CostModel, "probe_backbone", lambda *_: Probe(SECONDS_PER_PIXEL, 1e-3, 20)),
        patch("search.strategies.default_space.find_cuda_problem", lambda: "The replay simulates a CPU."),
        patch("search.strategies.cost_model.get_core_count", lambda: CORE_COUNT),
        patch("search.strategies.cost_model.supports_bfloat16", lambda _: False),
        patch("search.execution.scheduler.colorize_dataset"),
    ):
        run_directory = RunDirectory(Store(path, path), RunData(dataset, folds), settings)
        strategy = BudgetedSearch(
            settings,
            BackboneStore(dataset, median_side),
            run_directory,
            lambda: executor.now,
            test_sample_count,
        )
        configure(strategy)
        run_directory.initialize_files()
        if strategy.has_work():
            with Recorder(strategy) as recorder:
                schedule_jobs(strategy, executor, recorder, gpus_per_trial=0)
    return strategy


def create_ridge_problem(seed, get_signal=lambda candidate: 0.0, sample_count=240, class_count=3):
    """Return a dataset, its folds and a `train` function that fits ridge classifiers out of fold.

    Candidates with a setting in common have features in common, so a search can learn what fits the
    labels. With a signal of 0, the features are independent of the labels.
    """
    rng = np.random.default_rng(seed)
    labels = rng.permutation(sample_count) % class_count
    ids = [f"{index:04}" for index in range(sample_count)]
    stacks = rng.integers(256, size=(sample_count, 3, 8, 8), dtype=np.uint8)
    dataset = Dataset(
        ids=ids,
        labels=list(map(str, labels)),
        classes=list(map(str, range(class_count))),
        groups=None,
        digests=ids,
        stacks={Shape(size, fit): stacks for size in (32, 48, 64, 96, 224) for fit in ("pad", "squash")},
        encoding=Encoding(channels=3, bits=8, kind="image"),
    )
    folds = assign_folds(dataset, 3, seed)

    @cache
    def draw_features(*_setting):
        return rng.normal(size=(sample_count, 3))

    def train(candidate, fold):
        recipe = candidate.recipe
        settings = recipe.model_dump(include={"size", "drop_stages", "turns", "mirror", "wobble", "shift"})
        settings |= {"backbone": candidate.backbone, "seed": candidate.seed}
        features = np.hstack([draw_features(*setting) for setting in settings.items()])
        features[:, -class_count:] += get_signal(candidate) * np.eye(class_count)[labels]
        model = RidgeClassifier().fit(features[folds != fold], labels[folds != fold])
        pass_count = 1 / 3 if recipe.frozen else 2.5 * recipe.epochs + 1
        seconds = 0.2 + SECONDS_PER_PIXEL * sample_count * recipe.input_size**2 * pass_count
        return model.decision_function(features[folds == fold]).astype(np.float32), seconds

    return dataset, folds, train
