from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tasks.grouping.updates import StoredSample, extend_folds, match_samples


def create_dataset(samples):
    groups = [sample.group for sample in samples]
    return SimpleNamespace(
        ids=[sample.sample for sample in samples],
        labels=[sample.label for sample in samples],
        digests=[sample.pixels for sample in samples],
        groups=groups,
        list_groups=lambda: groups,
    )


@given(st.lists(st.tuples(st.integers(0, 11), st.sampled_from(["kept", "removed", "new"])), min_size=6))
def test_no_group_spans_folds_over_time_and_stored_samples_keep_theirs(rows):
    rows = [(0, "kept"), *rows]
    samples = [
        StoredSample(f"s{row}", "ab"[row % 2], f"g{group}", group % 3, f"d{row}", b"")
        for row, (group, _) in enumerate(rows)
    ]
    by_state = {
        state: [sample for sample, (_, value) in zip(samples, rows, strict=True) if value == state]
        for state in ("kept", "removed", "new")
    }
    dataset = create_dataset(by_state["new"] + by_state["kept"])
    matches = match_samples(dataset, by_state["kept"] + by_state["removed"])
    groups, folds = extend_folds(dataset, matches, by_state["removed"], np.arange(len(samples)), 3)
    assert groups == dataset.groups
    pairs = {
        *zip(groups, folds, strict=True),
        *((sample.group, sample.fold) for sample in by_state["kept"] + by_state["removed"]),
    }
    assert len(pairs) == len({group for group, _ in pairs})


def test_new_samples_balance_each_class_over_the_folds():
    stored = [StoredSample(f"s{row}", "a", f"g{row}", 0, f"d{row}", b"") for row in range(4)]
    new = [StoredSample(f"n{row}", "ab"[row >= 4], f"h{row}", -1, f"e{row}", b"") for row in range(8)]
    dataset = create_dataset(stored + new)
    _, folds = extend_folds(dataset, match_samples(dataset, stored), [], np.arange(12), 2)
    assert list(folds[4:8]) == [1] * 4
    assert sorted(folds[8:]) == [0, 0, 1, 1]
