"""The budgeted search on a simulated clock, without Ray, so that many searches can be compared."""

import heapq
from collections import deque
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from itertools import count
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from sklearn.linear_model import RidgeClassifier

from search.clock import Clock
from search.config.settings import Settings
from search.execution.executors import Executors
from search.jobs import ExtractJob, FineTuneJob, JobResult, Usage
from search.plans import SearchPlan, Workspace
from search.storage.backbone_store import BackboneStore
from search.storage.backend import Store
from search.storage.run_data import RunData
from search.storage.run_directory import RunDirectory
from search.strategies.probe import Probe
from tasks.data.dataset import Dataset
from tasks.data.folds import assign_folds
from tasks.formats.encoding import Encoding
from tasks.models.checkpoint import serialize_checkpoint
from tasks.training.trial import Trial

CORE_COUNT = 2
SECONDS_PER_PIXEL = 3e-7
HEADS_SECONDS = 0.6


class SimulatedExecutor:
    """`train(candidate, fold)` returns that trial's logits, or None if it diverges, and its seconds."""

    can_train = True

    def __init__(self, train, core_count=CORE_COUNT):
        self.train = train
        self.core_count = core_count
        self.now = 0.0
        self.start_delay = 0.0  # Until the job that was simulated last has its inputs.

    def list_nodes(self):
        return [{"CPU": self.core_count, "memory": 2**40}]

    def share_input(self, value):
        return None

    share_plugins = share_input

    def run_jobs(self, source):
        queued = deque()
        running = []
        free_workers = list(range(self.core_count))
        job_ids = map(str, count())
        while True:
            while request := source.request_job(job_id := next(job_ids)):
                queued.append((job_id, request.job))
            while queued and free_workers:
                job_id, job = queued.popleft()
                worker = free_workers.pop()
                source.on_job_start(job_id)
                result = self.simulate_job(job, worker)
                end_time = self.now + self.start_delay + result.usage.seconds
                heapq.heappush(running, (end_time, job_id, worker, job, result))
            if not running:
                return
            while self.now < running[0][0]:
                self.now = min(self.now + 0.5, running[0][0])
                if source.should_stop():
                    return
            _, job_id, worker, job, result = heapq.heappop(running)
            free_workers.append(worker)
            self.finish_job(job, result)
            source.on_job_complete(job_id, result)

    def finish_job(self, job, result):
        """Take note of a job that was not cancelled."""

    def simulate_job(self, job, worker):
        candidate = job.candidate
        if isinstance(job, ExtractJob):
            seconds = SECONDS_PER_PIXEL * len(job.rows) * candidate.recipe.input_size**2
            return JobResult(usage=Usage(seconds), features=np.zeros((len(job.rows), 1, 1, 1), np.float32))
        folds = [job.fold] if isinstance(job, FineTuneJob) else job.folds
        logits, seconds = zip(*(self.train(candidate, fold) for fold in folds), strict=True)
        usage = Usage(sum(seconds) if isinstance(job, FineTuneJob) else HEADS_SECONDS)
        if logits[0] is None:
            return JobResult(usage=usage, divergence="diverged")
        weights = serialize_checkpoint(candidate, {})
        refit_weights = weights if candidate.recipe.refit else None
        trials = [
            Trial(fold, dict.fromkeys(candidate.recipe.heads, fold_logits), weights, refit_weights)
            for fold, fold_logits in zip(folds, logits, strict=True)
        ]
        return JobResult(trials, usage)


class BlockingThreadPool(ThreadPoolExecutor):
    """Finishes each write before the simulated clock advances."""

    def submit(self, *arguments):
        future = super().submit(*arguments)
        wait([future])
        return future


class Replay(NamedTuple):
    run_directory: RunDirectory
    attempts: list
    seconds: float
    incomplete_work: list[str]


def replay_search(
    path,
    dataset,
    folds,
    settings: Settings,
    executor,
    test=None,
    probe=lambda *_: Probe(SECONDS_PER_PIXEL, 1e-3, 20),
):
    """Simulate a search with `executor`. The cost model's timing of a backbone is `probe`."""

    def load_no_weights(store, backbones, _):
        store.pretrained |= {backbone: {"weight": np.zeros(1)} for backbone in backbones}

    with (
        patch.object(BackboneStore, "load_weights", load_no_weights),
        patch("search.strategies.cost_model.time_forward_pass", probe),
        patch("search.strategies.default_space.find_cuda_problem", lambda: "The replay simulates a CPU."),
        patch("search.strategies.default_space.get_core_count", lambda: executor.core_count),
        patch("search.strategies.cost_model.get_core_count", lambda: CORE_COUNT),
        patch("search.strategies.cost_model.supports_bfloat16", lambda _: False),
        patch("search.execution.scheduler.JobInputs"),
        patch("search.plans.InterimSelector"),
        patch("search.execution.recorder.ThreadPoolExecutor", BlockingThreadPool),
        patch("os.fsync", lambda _: None),
    ):
        run_directory = RunDirectory(Store(path, path), RunData(dataset, folds), settings)
        backbone_store = BackboneStore(clock=Clock(0, lambda: executor.now))
        executors = Executors(settings, run_directory.log_path, executor)
        plan = SearchPlan(Workspace(run_directory, settings, backbone_store, executors, test))
        run_directory.initialize_files()
        incomplete_work = plan.execute()
    return Replay(run_directory, plan.history.attempts, executor.now, incomplete_work)


def create_ridge_problem(seed, get_signal=lambda candidate: 0.0, sample_count=240, class_count=3, side=32):
    """Return a dataset, its folds and a `train` function that fits ridge classifiers out of fold.

    Candidates with a setting in common have features in common, so a search can learn what fits the
    labels. With a signal of 0, the features are independent of the labels.
    """
    rng = np.random.default_rng(seed)
    labels = rng.permutation(sample_count) % class_count
    ids = [f"{index:04}" for index in range(sample_count)]
    dataset = Dataset(
        ids=ids,
        labels=list(map(str, labels)),
        classes=list(map(str, range(class_count))),
        groups=None,
        digests=ids,
        stacks={},
        encoding=Encoding(channels=3, bits=8, kind="image"),
        sizes=[(side, side)] * sample_count,
        thumbnails=rng.integers(256, size=(sample_count, 3, 32, 32), dtype=np.uint8),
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
        seconds = 0.2 + SECONDS_PER_PIXEL * sample_count * recipe.input_size**2 * (2.5 * recipe.epochs + 1)
        return model.decision_function(features[folds == fold]).astype(np.float32), seconds

    return dataset, folds, train
