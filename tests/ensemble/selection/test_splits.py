from dataclasses import replace

import numpy as np

from ensemble.selection.splits import iter_splits
from tests.pools import Population

POOL = Population(member_count=2, group_size=4).draw_pool(200)


def test_selection_and_evaluation_rows_have_the_same_fold_and_disjoint_groups():
    for selection_indices, evaluation_indices in iter_splits(POOL):
        assert len({*POOL.folds[selection_indices], *POOL.folds[evaluation_indices]}) == 1
        assert len(selection_indices) == 32
        assert not set(POOL.groups[selection_indices]) & set(POOL.groups[evaluation_indices])


def test_each_row_is_evaluated_once():
    assert sorted(
        np.concatenate([evaluation_indices for _, evaluation_indices in iter_splits(POOL)])
    ) == list(range(len(POOL.labels)))


def test_without_groups_each_class_is_spread_evenly():
    pool = replace(POOL, folds=None, groups=None)
    counts = [np.bincount(pool.labels[evaluation_indices]) for _, evaluation_indices in iter_splits(pool)]
    assert np.ptp(counts, axis=0).max() <= 1
