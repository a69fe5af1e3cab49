"""An update renames a class, and so reverses the class order, while the run is loaded or exported."""

import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import ensemble
from ensemble.explanation.neighbors import read_training_samples
from ensemble.export import export_bundle
from search.storage.backend import Store
from search.updates.transaction import finish_update
from tasks.inference import fold_models
from tasks.io.atomic import write_atomic

IMAGES = np.random.default_rng(0).integers(256, size=(2, 16, 16, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def versions(write_run, write_stripes, tmp_path_factory):
    """Return the run before and after the update."""
    root = tmp_path_factory.mktemp("versions")
    runs = []
    for sample_count, classes in (12, ("ant", "bee")), (14, ("wasp", "bee")):
        (run := root / classes[0]).mkdir()
        data = write_stripes(root / f"{classes[0]}-data", sample_count, classes)
        runs.append(write_run(run, data, [{"frozen": True, "heads": ("ridge",)}]))
    return runs


@pytest.fixture(scope="module")
def expected(versions):
    first, second = (describe_classifier(ensemble.load(run, gpu=False)) for run in versions)
    assert all(old != new for old, new in zip(first, second, strict=True))
    return first, second


@pytest.fixture
def run(versions, tmp_path):
    return Path(shutil.copytree(versions[0], tmp_path / "run"))


def describe_classifier(classifier):
    probabilities = classifier.predict_proba(IMAGES).tolist()
    return (
        list(classifier.classes_),
        probabilities,
        classifier.fingerprints,
        read_training_samples(classifier),
    )


def apply_update(run, updated_run, copy_count=None):
    """Complete the update, and copy `copy_count` of its files into the run. By default, finish it."""
    if not (run / ".update").exists():
        shutil.copytree(updated_run, run / ".update")
    copy_indices = count()

    def copy_file(path, content):
        if next(copy_indices) == copy_count:
            raise InterruptedError
        write_atomic(path, content)

    with patch("search.updates.transaction.write_atomic", copy_file), suppress(InterruptedError):
        finish_update(Store(run, run))


@pytest.mark.parametrize("is_pending", [False, True])
def test_an_update_between_loading_and_first_use_has_no_effect(run, versions, expected, is_pending):
    if is_pending:
        apply_update(run, versions[1], 0)
    classifier = ensemble.load(run, gpu=False)
    apply_update(run, versions[1])
    assert describe_classifier(classifier) == expected[is_pending]


@pytest.mark.parametrize("read_index", [0, 2])
@pytest.mark.parametrize(("is_pending", "copy_count"), [(False, 7), (False, None), (True, None)])
def test_an_update_during_loading_gives_the_new_version(
    run, versions, expected, monkeypatch, is_pending, copy_count, read_index
):
    if is_pending:
        apply_update(run, versions[1], 0)
    read_candidate = fold_models.read_candidate
    read_indices = count()

    def update_and_read(path):
        if next(read_indices) == read_index:
            apply_update(run, versions[1], copy_count)
        return read_candidate(path)

    monkeypatch.setattr(fold_models, "read_candidate", update_and_read)
    assert describe_classifier(ensemble.load(run, gpu=False)) == expected[1]


def test_an_update_during_an_export_gives_a_bundle_of_one_version(run, versions, expected, tmp_path):
    updates = [versions[1]]

    def load_and_update(*arguments, **options):
        classifier = ensemble.load(*arguments, **options)
        if updates:
            apply_update(run, updates.pop())
        return classifier

    with patch("ensemble.export.load", load_and_update):
        export_bundle(run, tmp_path / "bundle")
    bundle = ensemble.load(tmp_path / "bundle", gpu=False)
    assert describe_classifier(bundle)[:2] == expected[1][:2]
    assert len(bundle.fingerprints) == 28
