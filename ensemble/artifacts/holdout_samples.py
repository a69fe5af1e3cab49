"""test_samples.parquet: every test sample, and the reason why it is not scored, if there is one."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from ensemble.artifacts.paths import TEST_SAMPLES_FILE
from tasks.io.parquet import read_parquet, write_parquet

GROUP_REASON = "training group "  # Every other reason for an exclusion is a copy.


class HoldoutSample(NamedTuple):
    sample: str
    label: str | None
    group: str | None
    pixels: str  # The digest.
    excluded: str  # The reason, which is empty for a sample that is scored.
    probabilities: list[float] | None = None  # From the ensemble that was last scored.


def write_test_samples(directory: Path, samples: Sequence[HoldoutSample], key: str = "") -> None:
    """Store `samples` in a run directory. `key` identifies the data from which the reasons follow."""
    types = dict.fromkeys(HoldoutSample._fields, pa.string()) | {"probabilities": pa.list_(pa.float64())}
    schema = pa.schema(types, {"key": key})
    table = pa.Table.from_pylist([sample._asdict() for sample in samples], schema)
    write_parquet(directory / TEST_SAMPLES_FILE, table)


def store_test_probabilities(directory: Path, probabilities: list[list[float]]) -> None:
    table = read_parquet(directory / TEST_SAMPLES_FILE, HoldoutSample._fields[:-1])
    write_parquet(
        directory / TEST_SAMPLES_FILE, table.append_column("probabilities", pa.array(probabilities))
    )


def read_test_samples(directory: Path, key: str | None = None) -> list[HoldoutSample]:
    """Return the samples in the order of test.csv, or none if the file is absent or has another `key`."""
    if not (path := directory / TEST_SAMPLES_FILE).exists():
        return []
    table = read_parquet(path)
    if key is not None and (table.schema.metadata or {}).get(b"key") != key.encode():
        return []
    return [HoldoutSample(**row) for row in table.to_pylist()]
