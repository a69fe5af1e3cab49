from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tasks.data.dataset import Dataset
from tasks.data.folds import assign_folds
from tasks.formats.encoding import Encoding
from tasks.runtime.errors import InputError


def make_dataset(labels, groups=None, images=None):
    ids = list(map(str, range(len(labels))))
    digests = list(map(str, images or ids))
    encoding = Encoding(channels=3, bits=8, kind="image")
    return Dataset(ids, list(labels), sorted(set(labels)), groups and list(groups), digests, {}, encoding)


ROWS = st.lists(
    st.tuples(st.sampled_from("abc"), st.sampled_from("pqrstuvwxy"), st.integers(0, 200)), min_size=4
)


@given(ROWS, st.booleans(), st.integers(2, 4), st.integers(0, 9))
def test_groups_and_duplicates_never_span_folds_and_no_fold_is_empty(rows, is_grouped, fold_count, seed):
    labels, groups, images = zip(*rows, strict=True)
    try:
        sample_folds = assign_folds(
            make_dataset(labels, groups if is_grouped else None, images), fold_count, seed
        )
    except InputError:
        # Each duplicate reduces the number of independent units by at most one.
        assert (
            len(set(groups if is_grouped else range(len(rows)))) - (len(rows) - len(set(images))) < fold_count
        )
        assume(False)
    assert set(sample_folds) == set(range(fold_count))
    for keys in [images, groups] if is_grouped else [images]:
        assert len(set(zip(keys, sample_folds, strict=True))) == len(set(keys))


@pytest.mark.parametrize("groups", [None, [f"g{index // 2}" for index in range(60)]])
def test_folds_are_stratified_by_class(groups):
    labels = np.array(list("a" * 48 + "b" * 12))
    sample_folds = assign_folds(make_dataset(labels, groups), 3, seed=0)
    assert [np.bincount(sample_folds[labels == name]).tolist() for name in "ab"] == [[16] * 3, [4] * 3]


def test_folds_depend_on_the_seed_but_not_on_names_or_order():
    dataset = make_dataset("aab" * 10, [f"g{index % 12}" for index in range(30)])
    renamed = replace(
        dataset,
        labels=[{"a": "z", "b": "y"}[label] for label in dataset.labels[::-1]],
        groups=[group[::-1] for group in dataset.groups[::-1]],
        digests=dataset.digests[::-1],
    )
    np.testing.assert_array_equal(assign_folds(dataset, 4, 0), assign_folds(renamed, 4, 0)[::-1])
    assert (assign_folds(dataset, 4, 0) != assign_folds(dataset, 4, 1)).any()


@pytest.mark.parametrize("labels", ["aaaaaaab", "aabbc"])
def test_classes_with_fewer_samples_than_folds_use_distinct_folds(labels):
    for seed in range(10):
        sample_folds = assign_folds(make_dataset(labels), 4, seed)
        assert set(sample_folds) == {0, 1, 2, 3}
        assert len(set(zip(labels, sample_folds, strict=True))) == 5


def test_fewer_groups_than_folds_is_rejected():
    with pytest.raises(InputError, match=r"the data has 2 groups\. Lower --folds"):
        assign_folds(make_dataset("abab", "ppqq"), 3, 0)
