"""Selection of weighted members from a pool."""

from collections import Counter

import numpy as np

from ensemble.arrays import Ints, slice_blocks
from ensemble.artifacts.schema import Member
from ensemble.config import Method, Selection
from ensemble.pool.pool import Pool
from ensemble.scoring.calibration import fit_temperatures
from ensemble.scoring.fusion import softmax
from ensemble.scoring.metrics import get_metric
from ensemble.selection.constraints import UNCONSTRAINED, SelectionConstraints, build_constraints
from ensemble.selection.methods import METHODS
from ensemble.selection.selection_data import LARGE_CLASS_COUNT, SelectionData


def select_members(pool: Pool, selection: Selection) -> list[Member]:
    """Return the selected members in order of decreasing weight. The weights sum to one."""
    pool = pool.sort_classes()
    selector = Selector(pool, pool.get_canonical_order(), selection)
    return selector.run_method(selection.method, selector.constraints)


class Selector:
    """Fits the members' temperatures on `rows` once, and runs any number of selection methods on them."""

    def __init__(self, pool: Pool, rows: Ints, selection: Selection) -> None:
        # Sort by name, so that neither ties nor rounding depend on the member order of the pool.
        order = np.argsort(pool.members)
        labels = pool.labels[rows]
        class_count = len(pool.classes)
        if class_count < LARGE_CLASS_COUNT:
            probabilities = np.empty((len(order), class_count, len(rows)), np.float32)
        else:
            probabilities = np.empty((len(order), len(rows), class_count), np.float32).mT
        self._names = [pool.members[member] for member in order]
        self.constraints = build_constraints(
            self._names, pool.timing, selection.max_ms, selection.max_members
        )
        self._temperatures = np.empty(len(order), np.float32)
        row_blocks = slice_blocks(len(rows), class_count)
        for block in slice_blocks(len(order), probabilities[0].size):
            logits = probabilities[block]
            for member_logits, member in zip(logits, order[block], strict=True):
                for part in row_blocks:
                    member_logits[:, part] = pool.logits[member].take(rows[part], axis=0).T
            self._temperatures[block] = fit_temperatures(logits, labels)
            for part in row_blocks:
                logits[..., part] = softmax(logits[..., part] / self._temperatures[block, None, None])
        self._data = SelectionData(
            probabilities,
            labels,
            get_metric(selection, pool.classes),
            pool.get_scored_mask(selection.unscored),
        )

    def run_method(self, method: Method, constraints: SelectionConstraints = UNCONSTRAINED) -> list[Member]:
        """Return the members that `method` selects within `constraints`, in order of decreasing weight."""
        chosen = Counter(METHODS[method](self._data, constraints))
        total = chosen.total()
        return [
            Member(
                name=self._names[index], weight=count / total, temperature=float(self._temperatures[index])
            )
            for index, count in chosen.most_common()
        ]
