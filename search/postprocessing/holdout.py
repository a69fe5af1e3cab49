"""Reading and scoring --test data."""

import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ensemble.artifacts.fingerprints import find_training_copies
from ensemble.inference.classifier import Classifier
from ensemble.inference.predictions import Predictions
from search.config.settings import Settings
from search.storage.feature_cache import FeatureCache
from search.storage.run_data import RunData
from tasks.data.dataset import Dataset, load_dataset
from tasks.data.description import find_test_problems
from tasks.data.resize import Shape
from tasks.discovery.scan import Manifest, create_input_error, list_samples
from tasks.formats.encoding import Encoding
from tasks.grouping.inference import read_groups
from tasks.inference.fold_models import FoldModels
from tasks.runtime.device import as_tensor
from tasks.runtime.errors import InputError

_MAX_CACHED_VALUES = 2**15  # For each sample and candidate.


def load_test(
    test: Path | None, manifest: Manifest, train: RunData, shapes: Collection[Shape], settings: Settings
) -> Dataset | None:
    """Return the test dataset, if any. It is loaded before training so that errors surface early."""
    encoding = train.dataset.encoding
    test_manifest = _list_test_samples(test, manifest, settings, encoding) if test else manifest.test
    if test_manifest is None:
        return None
    dataset = load_dataset(test_manifest, shapes, reference_encoding=encoding)
    if problems := find_test_problems(train.dataset, dataset):
        raise create_input_error(problems)
    return replace(dataset, groups=read_groups(train.grouping, dataset))


def classify_test(classifier: Classifier, test: Dataset, train_sample_count: int) -> Predictions:
    """Return the predictions. The features of a test set of usual size are cached for updates."""

    def get_features(models: FoldModels, channels: NDArray[np.generic]) -> Tensor | None:
        loaded = models.load_models(channels.shape[1])
        value_count = len(loaded) * math.prod(loaded[0].network.get_tta_shape(channels.shape[1]))
        if len(test.ids) > train_sample_count or value_count > _MAX_CACHED_VALUES:
            return None
        cache = FeatureCache(
            classifier.directory, test, f"test{models.compute_network_checksum(channels.shape[1])}"
        )
        cached = cache.read_features(models.candidate)
        rows = np.setdiff1d(np.arange(len(channels)), cached.indices if cached else []).astype(np.int64)
        if cached and not len(rows):
            return as_tensor(cached.values)
        new_features = models.compute_features(channels[rows], classifier.device)
        features = new_features.new_empty(len(channels), *new_features.shape[1:])
        features[as_tensor(rows)] = new_features
        if cached:
            features[as_tensor(cached.indices)] = as_tensor(cached.values)
        cache.write_features(models.candidate, features.numpy())
        return features

    return classifier.classify_dataset(test, get_features=get_features)


def score_test(classifier: Classifier, predictions: Predictions) -> dict[str, object]:
    """Return the fields `test` and `test_copies` of ensemble.json. Training copies are not scored."""
    is_copy = find_training_copies(classifier.directory, predictions.digests, predictions.descriptors)
    rows = np.flatnonzero(~is_copy)
    score = classifier.score_predictions(predictions.take_rows(rows)) if len(rows) else None
    return {"test": score, "test_copies": int(is_copy.sum())}


def _list_test_samples(test: Path, train: Manifest, settings: Settings, encoding: Encoding) -> Manifest:
    layout = settings.layout.model_copy(update={"images": settings.test_images or settings.images})
    manifest = list_samples(test, layout.model_copy(update={"groups": None}), encoding=encoding)
    if layout.groups:
        # Test groups only serve the interval and the check for overlap, so test data need not have any.
        with suppress(InputError):
            grouped_manifest = list_samples(test, layout, encoding=encoding)
            manifest = manifest if grouped_manifest.diagnostics.problems else grouped_manifest
    manifest = manifest.test or manifest  # Data with splits contributes only its test split.
    if settings.images and not settings.test_images and test.is_file():
        training_files = {sample.files for sample in train.samples}
        if shared_ids := [sample.id for sample in manifest.samples if sample.files in training_files]:
            raise InputError(
                f"Under --images, {test} names files that are training samples, such as {shared_ids[0]}. "
                "Give the directory of the test images with --test-images."
            )
    return manifest
