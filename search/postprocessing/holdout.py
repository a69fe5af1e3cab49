"""Reading and scoring --test data."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ensemble.artifacts.columns import extract_columns
from ensemble.artifacts.fingerprints import find_training_copies, read_training_fingerprints
from ensemble.artifacts.holdout_samples import (
    GROUP_REASON,
    HoldoutSample,
    read_test_samples,
    write_test_samples,
)
from ensemble.artifacts.schema import Student
from ensemble.inference.classifier import Classifier
from ensemble.inference.predictions import Predictions
from ensemble.inference.stored_test import score_test_samples
from ensemble.pool.units import capture_units, check_single_value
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
    if settings.unit:
        columns = extract_columns(dataset, train.dataset.description)
        units = capture_units(settings.unit, dataset.ids, columns)
        check_single_value(settings.unit, units, dataset.labels, "label")
    return replace(dataset, groups=_read_test_groups(dataset, train, settings))


def score_test(classifier: Classifier, predictions: Predictions) -> dict[str, object]:
    """Return the test fields of ensemble.json, and write test_samples.parquet and the ensemble's test.csv.

    Copies of training images and the samples of training groups are not scored.
    """
    run = classifier.directory.parent if isinstance(classifier.ensemble, Student) else classifier.directory
    _update_test_samples(run, predictions)
    grouping = classifier.record.grouping
    lacks_groups = bool(grouping and grouping.source) and not any(predictions.groups)
    return score_test_samples(run, classifier, predictions) | {"test_lacks_groups": lacks_groups}


def _update_test_samples(run: Path, predictions: Predictions) -> None:
    """Write test_samples.parquet, unless it describes the same data."""
    fingerprints = read_training_fingerprints(run)
    training = [sample for samples in fingerprints.values() for sample in samples]
    columns = predictions.ids, predictions.labels, predictions.groups, predictions.digests
    rows = list(zip(*columns, strict=True))
    names = [(sample.sample, sample.label, sample.group, sample.pixels) for sample in training]
    key = hashlib.sha256(ascii([names, rows]).encode()).hexdigest()
    with suppress(InputError):  # A damaged file is rewritten.
        if read_test_samples(run, key):
            return
    reasons = find_training_copies(
        fingerprints, predictions.digests, predictions.descriptors, predictions.labels
    )
    training_groups = {sample.group for sample in training if sample.group}
    for row, group in enumerate(predictions.groups):
        if group in training_groups and not reasons[row]:
            reasons[row] = f"{GROUP_REASON}{group}"
    samples = [HoldoutSample(*row, reason) for row, reason in zip(rows, reasons, strict=True)]
    write_test_samples(run, samples, key)


def _read_test_groups(test: Dataset, train: RunData, settings: Settings) -> list[str] | None:
    """Return the groups, in which a training group has the name under which the run stores it."""
    if settings.groups == "":
        return None
    groups = read_groups(train.grouping, test)
    if not groups or groups == test.ids:
        return None
    # A sample without a group has its own id as one, which a training sample may have too.
    return [
        f"test:{name}" if name == sample_id else train.group_names.get(name, name)
        for name, sample_id in zip(groups, test.ids, strict=True)
    ]


def _list_test_samples(test: Path, train: Manifest, settings: Settings, encoding: Encoding) -> Manifest:
    layout = settings.layout.model_copy(update={"images": settings.test_images or settings.images})
    manifest = list_samples(test, layout, encoding=encoding, training=train.description)
    manifest = manifest.test or manifest  # Data with splits contributes only its test split.
    if settings.images and not settings.test_images and test.is_file():
        training_files = {sample.files for sample in train.samples}
        if shared_ids := [sample.id for sample in manifest.samples if sample.files in training_files]:
            raise InputError(
                f"Under --images, {test} names files that are training samples, such as {shared_ids[0]}. "
                "Give the directory of the test images with --test-images."
            )
    return manifest
