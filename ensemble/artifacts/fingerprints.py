"""The fingerprints of every image that a run has trained on, which keep its copies out of test scores."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from ensemble.arrays import Mask
from ensemble.artifacts.paths import FINGERPRINT_FILE, REMOVED_FILE
from tasks.data.dataset import Dataset
from tasks.grouping.near_copies import (
    FREQUENCY_COUNT,
    STRICT_DISTANCE_RATIO,
    Descriptors,
    compute_descriptors,
    find_copy_pairs,
)
from tasks.io.parquet import read_parquet

_BLANK = bytes(2 * FREQUENCY_COUNT**2)  # It has no near copies.


def encode_descriptors(dataset: Dataset) -> list[bytes]:
    """Return each sample's descriptor for finding near copies. It is blank in unlabelled data."""
    if dataset.thumbnails is None:
        return [_BLANK] * len(dataset.ids)
    return [values.tobytes() for values in compute_descriptors(dataset.thumbnails).astype("<f2")]


def decode_descriptors(encoded: Sequence[bytes]) -> Descriptors:
    return (
        np.frombuffer(b"".join(encoded), "<f2")
        .reshape(-1, FREQUENCY_COUNT, FREQUENCY_COUNT)
        .astype(np.float32)
    )


def read_fingerprint_table(path: Path) -> pa.Table:
    """Return the table, with blank descriptors if it is in format 1."""
    table = read_parquet(path)
    if "descriptor" in table.column_names:
        return table
    return table.append_column("descriptor", pa.repeat(_BLANK, len(table)))


def read_training_fingerprints(directory: Path) -> dict[str, bytes]:
    """Return the descriptor of each pixel digest of a run or bundle, including removed samples."""
    paths = [directory / FINGERPRINT_FILE, *directory.glob(REMOVED_FILE)]
    columns = [read_fingerprint_table(path).to_pydict() for path in paths]
    return {
        digest: descriptor
        for table in columns
        for digest, descriptor in zip(table["pixels"], table["descriptor"], strict=True)
    }


def find_training_copies(directory: Path, digests: Sequence[str], descriptors: Sequence[bytes]) -> Mask:
    """Return the mask of the samples that are copies or near copies of a training image."""
    fingerprints = read_training_fingerprints(directory)
    is_copy = np.array([digest in fingerprints for digest in digests])
    # Sorted by digest, so that the result does not depend on the order of the files.
    rows = sorted(np.flatnonzero(~is_copy).tolist(), key=digests.__getitem__)
    encoded = [fingerprints[digest] for digest in sorted(fingerprints)] + [descriptors[row] for row in rows]
    first, second = find_copy_pairs(decode_descriptors(encoded), STRICT_DISTANCE_RATIO).T - len(fingerprints)
    is_copy[np.array(rows, np.intp)[first[(first >= 0) & (second < 0)]]] = True
    return is_copy
