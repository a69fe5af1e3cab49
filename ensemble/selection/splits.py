"""Splits of a pool into selection rows and evaluation rows.

Both come from one fold. The models of every other fold were trained on this fold's labels, and a selection
from a large pool would leak those labels.
"""

from collections.abc import Iterator

import numpy as np

from ensemble.arrays import Ints
from ensemble.pool.pool import Pool

_SPLITS_PER_FOLD = 5


def iter_splits(pool: Pool) -> Iterator[tuple[Ints, Ints]]:
    """Yield (selection indices, evaluation indices). Each row is evaluated once.

    Groups are never split, so a fold with a single group has no selection rows.
    """
    rows = pool.get_canonical_order()
    folds = np.zeros_like(rows) if pool.folds is None else pool.folds[rows]
    for fold in np.unique(folds):
        fold_rows = rows[folds == fold]
        # The rows are sorted by label, so round-robin assignment stratifies the parts by class.
        parts = get_unit_indices(pool, fold_rows) % _SPLITS_PER_FOLD
        for part in np.unique(parts):
            yield fold_rows[parts != part], fold_rows[parts == part]


def get_unit_indices(pool: Pool, rows: Ints) -> Ints:
    """Return each row's group index, in order of first appearance. Without groups, each row is a group."""
    if pool.groups is None:
        return np.arange(len(rows))
    _, first_indices, units = np.unique(pool.groups[rows], return_index=True, return_inverse=True)
    return first_indices.argsort().argsort()[units]
