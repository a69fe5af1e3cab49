"""Reading and scoring --test data."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from ensemble.artifacts.fingerprints import find_training_copies
from ensemble.inference.classifier import Classifier
from ensemble.inference.predictions import Predictions
from search.config.settings import Settings
from search.storage.run_data import RunData
from tasks.data.dataset import Dataset, load_dataset
from tasks.data.description import find_test_problems
from tasks.data.sample_cache import SampleCache
from tasks.discovery.scan import Manifest, create_input_error, list_samples
from tasks.formats.encoding import Encoding
from tasks.grouping.inference import read_groups
from tasks.runtime.errors import InputError


def load_test(
    test: Path | None,
    manifest: Manifest,
    train: RunData,
    settings: Settings,
    cache: SampleCache | None = None,
) -> Dataset | None:
    """Return the test dataset, if any. It is loaded before training so that errors surface early."""
    encoding = train.dataset.encoding
    test_manifest = _list_test_samples(test, manifest, settings, encoding) if test else manifest.test
    if test_manifest is None:
        return None
    dataset = load_dataset(test_manifest, [], encoding, cache)
    if problems := find_test_problems(train.dataset, dataset):
        raise create_input_error(problems)
    return replace(dataset, groups=read_groups(train.grouping, dataset))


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
