"""Synthetic pools with a known distribution, for the selection benchmarks and tests."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ensemble.arrays import Floats, Ints
from ensemble.pool.pool import Pool

FOLD_COUNT = 5


def make_pool(logits: Floats, labels: Ints, folds: Ints | None = None, groups: Ints | None = None) -> Pool:
    """Return a pool of logits: (members, samples, classes) with generated names."""
    members, samples, classes = (
        tuple(f"{letter}{index:0{len(str(size))}}" for index in range(size))
        for letter, size in zip("msc", logits.shape, strict=True)
    )
    return Pool(members, samples, classes, labels, np.asarray(logits, np.float32), folds, groups)


@dataclass(frozen=True)
class Population:
    """Simulated members of fixed signal strength, from which any number of samples can be drawn.

    A member's noise has a common, a per-family and an individual component. With groups, the samples of one
    group also have a common difficulty and class bias.
    """

    member_count: int = 30
    class_count: int = 4
    group_size: int = 1
    seed: int = 0
    gain: float = 1  # Scales the signal of every member.

    def draw_pool(self, sample_count: int, seed: int = 0, class_sizes: tuple[int, ...] = ()) -> Pool:
        """Return a pool. With `class_sizes`, the classes have exactly those proportions."""
        member_rng = np.random.default_rng(self.seed)
        rng = np.random.default_rng([self.seed, seed + 1])
        family_count = 1 + self.member_count // 4
        family_indices = member_rng.integers(family_count, size=self.member_count)
        strengths = member_rng.uniform(0.9, 2.0, family_count)[family_indices] + member_rng.normal(
            0, 0.15, self.member_count
        )
        class_weights = np.geomspace(1, 0.3, self.class_count)

        labels = rng.choice(self.class_count, sample_count, p=class_weights / class_weights.sum())
        if class_sizes:
            labels = np.arange(self.class_count).repeat(
                np.multiply(class_sizes, sample_count // sum(class_sizes))
            )
        groups = np.arange(sample_count) // self.group_size
        signal = self.gain * np.eye(self.class_count)[labels]
        common_noise = rng.normal(0, 0.6, signal.shape)
        if self.group_size > 1:
            signal *= rng.normal(1, 0.3, (groups[-1] + 1, 1))[groups]
            common_noise += rng.normal(0, 0.4, (groups[-1] + 1, self.class_count))[groups]
        family_noise = 0.65 * rng.standard_normal((family_count, *signal.shape), np.float32)
        logits = rng.standard_normal((self.member_count, *signal.shape), np.float32)
        for member_logits, family_index, strength in zip(logits, family_indices, strengths, strict=True):
            bias = member_rng.normal(0, 0.25, self.class_count)
            scale = member_rng.lognormal(0.5, 0.5)
            member_logits[:] = scale * (
                strength * signal + common_noise + family_noise[family_index] + 0.45 * member_logits + bias
            )
        return make_pool(logits, labels, groups % FOLD_COUNT, groups if self.group_size > 1 else None)


def make_random_pool(
    seed: int, member_count: int = 300, sample_count: int = 200, class_count: int = 3
) -> Pool:
    """Return a pool whose logits are independent of the labels."""
    rng = np.random.default_rng(seed)
    labels = np.arange(sample_count) % class_count
    return make_pool(
        rng.normal(size=(member_count, sample_count, class_count)),
        labels,
        np.arange(sample_count) % FOLD_COUNT,
    )


def train_ridge_pools(
    seed: int,
    member_count: int = 300,
    sample_count: int = 200,
    class_count: int = 3,
    signal: float = 0,
    test_count: int = 0,
) -> tuple[Pool, Pool]:
    """Return a pool of out-of-fold ridge members, and their fold average on `test_count` new samples.

    Each member has 20 separate features. If `signal` is 0, the labels are independent of the features.
    """
    rng = np.random.default_rng(seed)
    labels = np.arange(sample_count + test_count) % class_count
    folds = np.arange(sample_count) // class_count % FOLD_COUNT
    centres = (
        signal * rng.uniform(0.3, 1, (member_count, 1, 1)) * rng.normal(size=(member_count, class_count, 20))
    )
    features = (
        rng.standard_normal((member_count, sample_count + test_count, 20), np.float32) + centres[:, labels]
    )
    targets = np.eye(class_count)[labels] - 1 / class_count
    logits = np.zeros((member_count, sample_count + test_count, class_count))
    for fold in range(FOLD_COUNT):
        train_indices = np.flatnonzero(folds != fold)
        validation_indices = np.flatnonzero(folds == fold)
        train_features = features[:, train_indices]
        weights = np.linalg.solve(
            train_features.mT @ train_features + np.eye(20), train_features.mT @ targets[train_indices]
        )
        logits[:, validation_indices] = features[:, validation_indices] @ weights
        logits[:, sample_count:] += features[:, sample_count:] @ weights / FOLD_COUNT
    return make_pool(logits[:, :sample_count], labels[:sample_count], folds), make_pool(
        logits[:, sample_count:], labels[sample_count:]
    )


def write_parquet(path: Path, pool: Pool) -> None:
    """Write `pool` as one Parquet file in the format for external pools."""
    columns = {
        "sample": pool.samples,
        "label": np.array(pool.classes)[pool.labels],
        "fold": pool.folds,
        "group": pool.groups,
    }
    sample_table = pa.table({name: values for name, values in columns.items() if values is not None})
    offsets = np.arange(len(pool.samples) + 1) * len(pool.classes)
    tables = [
        sample_table.append_column("member", pa.repeat(name, len(sample_table))).append_column(
            "logits", pa.ListArray.from_arrays(offsets, logits.ravel())
        )
        for name, logits in zip(pool.members, pool.logits, strict=True)
    ]
    table = pa.concat_tables(tables).replace_schema_metadata({"classes": json.dumps(pool.classes)})
    pq.write_table(table, path, use_dictionary=["member", "sample", "label"])
