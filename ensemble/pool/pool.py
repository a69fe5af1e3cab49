"""The pool: one row of out-of-fold logits for each member and sample."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from ensemble.arrays import Floats, Ints, Mask
from ensemble.artifacts.schema import Timing
from tasks.data.covariates import Columns
from tasks.runtime.errors import InputError
from tasks.runtime.text import get_natural_sort_key


@dataclass(frozen=True, eq=False)
class Pool:
    """The out-of-fold logits of every member, with the labels, folds and groups of the samples."""

    members: tuple[str, ...]
    samples: tuple[str, ...]
    classes: tuple[str, ...]
    labels: Ints  # (samples,), indices into classes
    logits: Floats  # (members, samples, classes), float32
    folds: Ints | None = None  # (samples,)
    groups: Ints | None = None  # (samples,)
    timing: Timing | None = None
    # Like `logits`, but from heads fitted on all samples outside a row's group, where a member has them.
    refit_logits: Floats | None = None
    columns: Columns = field(default_factory=dict)  # The other columns of a run's sheet.
    unit_indices: Ints | None = None  # If the rows are merged units, the row of each original sample.

    def use_refit_logits(self) -> Pool:
        """Return the pool for scoring, with the logits that are closest to those of the final predictor.

        Never select on it inside an estimate: each row depends on the labels of its own fold.
        """
        return (
            self if self.refit_logits is None else replace(self, logits=self.refit_logits, refit_logits=None)
        )

    def _take_logits(self, indices: Ints, axis: int) -> Pool:
        refit_logits = None if self.refit_logits is None else self.refit_logits.take(indices, axis)
        return replace(self, logits=self.logits.take(indices, axis), refit_logits=refit_logits)

    def take_subset(self, members: Ints | None = None, rows: Ints | None = None) -> Pool:
        """Return the pool restricted to `members` and `rows`, which are both indices."""
        pool = self
        if members is not None:
            pool = replace(
                pool._take_logits(members, axis=0), members=tuple(pool.members[index] for index in members)
            )
        if rows is not None:
            pool = replace(
                pool._take_logits(rows, axis=1),
                samples=tuple(pool.samples[index] for index in rows),
                labels=pool.labels[rows],
                folds=None if pool.folds is None else pool.folds[rows],
                groups=None if pool.groups is None else pool.groups[rows],
                columns={header: [cells[row] for row in rows] for header, cells in pool.columns.items()},
            )
        return pool

    def sort_classes(self) -> Pool:
        """Return the pool with its classes in natural order of their names, as in a run.

        An argmax takes the first of tied classes, and a sum rounds by the order of its terms. On the
        sorted pool, neither depends on the column order of the source.
        """
        classes = tuple(sorted(self.classes, key=lambda name: (get_natural_sort_key(name), name)))
        if classes == self.classes:
            return self
        order = np.array([self.classes.index(name) for name in classes])
        labels = order.argsort()[self.labels]
        return replace(self._take_logits(order, axis=2), classes=classes, labels=labels)

    def get_member_logits(self, names: Iterable[str]) -> Floats:
        """Return the logits of the named members: (members, samples, classes)."""
        return self.logits[[self.members.index(name) for name in names]]

    def predict_classes(self, names: Iterable[str]) -> Ints:
        """Return the top class of each of these members: (members, samples)."""
        return np.array([self.logits[self.members.index(name)].argmax(axis=1) for name in names])

    def get_scored_mask(self, unscored: Collection[str]) -> Mask:
        """Return the mask: (classes,) of the classes that are not in `unscored`."""
        if unknown := sorted(set(unscored) - set(self.classes)):
            raise InputError(
                f"`unscored` contains {unknown[0]!r}, which is not a class. Use any of {list(self.classes)}."
            )
        if set(unscored) == set(self.classes):
            raise InputError(f"`unscored` contains every class: {list(self.classes)}. Remove at least one.")
        return np.array([name not in unscored for name in self.classes])

    def get_canonical_order(self) -> Ints:
        """Return sample indices sorted by label and logit hash, independent of paths and row order."""
        rng = np.random.default_rng(0)
        rank = np.argsort(self.classes).argsort()
        hashes = np.zeros(len(self.samples), np.uint64)
        for member in np.argsort(self.members):
            bits = np.asarray(self.logits[member], np.float32).view(np.uint32)
            factors = rng.integers(2**64, size=len(self.classes), dtype=np.uint64)[rank]
            hashes += np.einsum("sc,c->s", bits, factors)  # Unlike matmul, casts without a full copy.
        keys = self.groups, self.folds, hashes, rank[self.labels]
        return np.lexsort([key for key in keys if key is not None])
