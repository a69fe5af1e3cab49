from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from search.config.settings import Settings
from search.storage import run_data
from search.storage.backend import Store
from search.storage.run_data import reconcile_samples
from search.storage.run_directory import RunDirectory
from tasks.data.dataset import load_dataset
from tasks.discovery.arrays import list_given_samples
from tasks.grouping.record import Grouping
from tasks.runtime.errors import InputError

IMAGES = list(
    (
        2000 + 1000 * gaussian_filter(np.random.default_rng(0).normal(size=(50, 32, 32)), 2, axes=(1, 2))
    ).astype(np.uint16)
)
PATIENTS = [f"P{index // 4}" for index in range(40)]


def load_images(images, groups):
    return load_dataset(list_given_samples(images, np.arange(len(images)) % 2, groups), [])


def store_data(directory, data, **settings):
    run_directory = RunDirectory(Store(directory, directory), data, Settings())
    run_directory.initialize_files()
    return lambda dataset: reconcile_samples(
        dataset, Settings(**settings), 2, run_directory.store, run_directory.record
    )


def get_group_folds(data):
    return dict(zip(data.dataset.groups, data.folds, strict=True))


@pytest.fixture
def first():
    return reconcile_samples(load_images(IMAGES[:40], PATIENTS), Settings(), 2, None, None)


def test_a_new_near_copy_under_a_group_of_another_fold_is_refused(first, tmp_path):
    folds = get_group_folds(first)
    other = next(name for name in folds if folds[name] != folds["P0"])
    update = store_data(tmp_path, first)
    images = [*IMAGES[:40], IMAGES[0].T]
    assert update(load_images(images, [*PATIENTS, "P0"])).update.added == 1
    with pytest.raises(InputError, match=r"40 is a near copy of 0 in fold"):
        update(load_images(images, [*PATIENTS, other]))


def test_a_renamed_group_keeps_its_fold_after_its_images_are_replaced(first, tmp_path):
    names = [f"X{name}" for name in PATIENTS]
    second = store_data(tmp_path, first)(load_images(IMAGES[:40], names))
    images = IMAGES[12:40] + IMAGES[40:43]
    third = store_data(tmp_path, second)(load_images(images, names[12:] + names[:12:4]))
    assert get_group_folds(third) == {f"X{name}": fold for name, fold in get_group_folds(first).items()}


def test_renamed_files_keep_groups_that_were_inferred_from_names(first, tmp_path):
    update = store_data(tmp_path, replace(first, grouping=Grouping(source="names", pattern="([^_]+)_")))
    data = update(replace(first.dataset, ids=[f"scan_{name}" for name in first.dataset.ids], groups=None))
    assert (data.dataset.groups, data.update.renamed) == (first.dataset.groups, 40)


def test_the_scale_is_kept_and_samples_far_outside_it_are_refused(first, tmp_path):
    update = store_data(tmp_path, first)
    groups = PATIENTS + ["Q"] * 4
    assert (
        update(load_images(IMAGES[:40] + [image + 50 for image in IMAGES[40:44]], groups)).dataset.encoding
        == first.dataset.encoding
    )
    with pytest.raises(InputError, match=r"far outside the run's value range \(4\)"):
        update(load_images(IMAGES[:40] + [15 * image for image in IMAGES[40:44]], groups))


@pytest.mark.parametrize("missing", [None, np.nan])
def test_a_missing_group_is_not_a_group(missing):
    with pytest.raises(InputError, match="Sample 1 has no group"):
        load_images(IMAGES[:2], ["a", missing])


def load_patients(patient_count):
    """Return 4 images of each patient, whose names and brightness show who they are."""
    count = 4 * patient_count
    rng = np.random.default_rng(0)
    images = [(rng.integers(0, 30, (16, 16)) + 9 * (index // 4)).astype(np.uint8) for index in range(count)]
    dataset = load_dataset(list_given_samples(images, np.arange(count) // 4 % 2, None), [])
    return replace(dataset, ids=[f"P{int(index) // 4}_{index}" for index in dataset.ids])


def test_a_grown_run_stops_when_its_samples_reveal_groups_that_span_its_folds(tmp_path):
    first = reconcile_samples(load_patients(8), Settings(), 2, None, None)
    assert first.dataset.groups is None
    with pytest.raises(InputError, match=r"belong together.*the groups come from the pattern"):
        store_data(tmp_path, first)(load_patients(16))
    assert store_data(tmp_path, first, groups="none")(load_patients(16)).update.added == 32


def test_a_grown_run_has_the_groups_of_a_new_run(tmp_path):
    first = reconcile_samples(load_patients(12), Settings(), 2, None, None)
    grown = store_data(tmp_path, first)(load_patients(20))
    assert grown.dataset.groups == [name.partition("_")[0] for name in grown.dataset.ids]
    assert len(set(zip(grown.dataset.groups, grown.folds, strict=True))) == 20


def test_unchanged_data_is_not_searched_again(first, tmp_path, monkeypatch):
    monkeypatch.delattr(run_data, "find_near_copies")
    monkeypatch.delattr(run_data, "infer_groups")
    data = store_data(tmp_path, first)(load_images(IMAGES[:40], PATIENTS))
    assert (data.update, list(data.folds)) == (None, list(first.folds))


def test_a_class_that_loses_most_samples_stops_the_update_unless_they_are_relabelled(first, tmp_path):
    update = store_data(tmp_path, first)
    rows = [row for row in range(40) if row % 2 == 0 or row < 16]
    images, labels, groups = ([values[row] for row in rows] for values in (IMAGES, "01" * 20, PATIENTS))
    with pytest.raises(InputError, match=r"of the classes 1 \(12 of 20\)"):
        update(load_dataset(list_given_samples(images, labels, groups), []))
    relabelled = load_dataset(list_given_samples(IMAGES[:40], list("02" * 20), PATIENTS), [])
    assert update(relabelled).update.relabelled == 20
