"""The inputs of jobs. Pixels are decoded when a job needs them, and evicted when others need the memory."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np

from search.execution.base import Executor
from search.execution.planner import JobPlanner
from search.jobs import ExtractJob, FineTuneJob, FitHeadsJob, Job
from search.storage.backbone_store import BackboneStore
from search.storage.run_data import read_stored_samples
from tasks.colorizations.builtin import colorize_dataset, count_planes
from tasks.data.covariates import append_covariates, encode_covariates, gather_columns
from tasks.data.dataset import Dataset
from tasks.data.resize import Shape
from tasks.formats.pixels import Pixels
from tasks.models.checkpoint import get_trial_weights_path, read_checkpoint
from tasks.plugins import get_plugins
from tasks.recipe import Candidate
from tasks.training.rescoring import StoredTrial

MAX_CACHED_BYTES = 2**30
_SHARED_COLORIZATION_COUNT = 8


class StackCache:
    """Decoded samples, of which the oldest are evicted beyond `MAX_CACHED_BYTES`."""

    def __init__(self) -> None:
        self._stacks: OrderedDict[tuple[str, Shape], Pixels] = OrderedDict()
        self.byte_count = 0

    def read_stacks(self, dataset: Dataset, shape: Shape, rows: Sequence[int]) -> Pixels:
        encoding = dataset.encoding
        if len(rows) * encoding.channels * encoding.bits / 8 * shape.size**2 > MAX_CACHED_BYTES / 4:
            return dataset.read_stacks(shape, np.array(rows))  # Mapped from a file.
        keys = {row: (dataset.digests[row], shape) for row in rows}
        if missing := {key: row for row, key in keys.items() if key not in self._stacks}:
            decoded = dataset.read_stacks(shape, np.array(list(missing.values())))
            self._stacks.update(zip(missing, map(np.array, decoded), strict=True))
            self.byte_count += decoded.nbytes
        stacks = np.stack([self._stacks[key] for key in keys.values()])
        while self.byte_count > MAX_CACHED_BYTES:
            self.byte_count -= self._stacks.popitem(last=False)[1].nbytes
        return stacks


class JobInputs:
    """Shares an input once for all the jobs that need it, so that it reaches each node once."""

    def __init__(self, executor: Executor, planner: JobPlanner, backbone_store: BackboneStore) -> None:
        self._share = executor.share_input
        self._planner = planner
        self._run_directory = planner.run_directory
        self._dataset = planner.run_directory.data.dataset
        self._backbone_store = backbone_store
        self._stacks = StackCache()
        self._weights: dict[str, object] = {}
        self._common_inputs = {
            "plugins": executor.share_plugins(get_plugins()),
            "split": self._share(self._run_directory.split),
            "encoding": self._share(self._dataset.encoding),
        }
        self._share_channels = lru_cache(_SHARED_COLORIZATION_COUNT)(self._colorize_and_share)
        self._read_stored_samples = cache(read_stored_samples)

    def share_inputs(self, job: Job) -> dict[str, object]:
        candidate = job.candidate
        shape = candidate.recipe.shape
        inputs = dict(self._common_inputs)
        match job:
            case ExtractJob():
                stacks = self._stacks.read_stacks(self._planner.get_dataset(job.is_test), shape, job.rows)
                inputs["stacks"] = self._share(stacks)
            case FitHeadsJob():
                store = self._run_directory.open_features(candidate)
                features = store.read_features(self._dataset.digests)
                if covariates := candidate.recipe.covariates:
                    features = append_covariates(
                        features, encode_covariates(covariates, gather_columns(self._dataset.samples))
                    )
                inputs["features"] = self._share(features)
                inputs["channel_count"] = self._share(
                    count_planes(candidate.colorization, self._dataset.encoding)
                )
            case FineTuneJob(is_trained=True):
                return inputs | self._share_stored_trial(candidate, job.fold)
            case FineTuneJob():
                inputs["channels"] = self._share_channels(candidate.colorization, shape, False)
                if self._planner.test:
                    inputs["test_channels"] = self._share_channels(candidate.colorization, shape, True)
        if candidate.weights_key not in self._weights:
            self._weights[candidate.weights_key] = self._share(self._backbone_store.get_weights(candidate))
        return inputs | {"pretrained": self._weights[candidate.weights_key]}

    def _colorize_and_share(
        self, colorization: str, shape: Shape, is_test: bool, rows: Sequence[int] = ()
    ) -> object:
        dataset = self._planner.get_dataset(is_test)
        stacks = self._stacks.read_stacks(dataset, shape, rows or range(len(dataset.ids)))
        return self._share(colorize_dataset(colorization, stacks, dataset.encoding))

    def _share_stored_trial(self, candidate: Candidate, fold: int) -> dict[str, object]:
        previous = self._planner.previous
        assert previous
        samples, _ = self._read_stored_samples(previous.store)
        scored_digests = [sample.pixels for sample in samples if sample.fold == fold]
        rows = np.flatnonzero(self._run_directory.split.folds == fold).tolist()
        stored = StoredTrial(
            weights=read_checkpoint(get_trial_weights_path(previous.path, candidate.name, fold)),
            logits=dict(
                zip(scored_digests, previous.read_logits(candidate, fold).swapaxes(0, 1), strict=True)
            ),
            stored_digests=[sample.pixels for sample in samples],
            fold_digests=[self._dataset.digests[row] for row in rows],
        )
        inputs = {"stored": self._share(stored)}
        if new_rows := [rows[index] for index in stored.find_new_positions()]:
            inputs["channels"] = self._colorize_and_share(
                candidate.colorization, candidate.recipe.shape, False, new_rows
            )
        return inputs
