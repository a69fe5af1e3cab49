"""The fingerprints of every image that a run has trained on, which keep its copies out of test scores."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ensemble.artifacts.paths import FINGERPRINT_FILE, REMOVED_FILE, SAMPLES_FILE
from tasks.data.dataset import Dataset
from tasks.data.folds import encode_values
from tasks.grouping.near_copies import DESCRIPTOR_TYPE, Descriptors, compute_descriptors, find_near_copies
from tasks.grouping.updates import StoredSample
from tasks.io.parquet import read_parquet
from tasks.runtime.errors import InputError

# The training samples of each pixel digest, removed ones included. A bundle has the digests alone.
type Fingerprints = Mapping[str, Sequence[StoredSample]]

_BLANK = bytes(DESCRIPTOR_TYPE.itemsize)  # It has no near copies.


def encode_descriptors(dataset: Dataset) -> list[bytes]:
    """Return each sample's descriptor for finding near copies. It is blank in unlabelled data."""
    if dataset.thumbnails is None:
        return [_BLANK] * len(dataset.ids)
    return [descriptor.tobytes() for descriptor in compute_descriptors(dataset)]


def decode_descriptors(encoded: Sequence[bytes]) -> Descriptors:
    """Return the descriptors. Those of formats 1 and 2 hold no pixels, and become blank."""
    return np.frombuffer(
        b"".join(value if len(value) == len(_BLANK) else _BLANK for value in encoded), DESCRIPTOR_TYPE
    )


def read_sample_tables(directory: Path, location: object) -> tuple[list[StoredSample], list[StoredSample]]:
    """Return a run's samples in their stored order, and those that updates have removed."""
    file = FINGERPRINT_FILE
    try:
        fingerprints = {row["sample"]: row for row in read_parquet(directory / file).to_pylist()}
        file = SAMPLES_FILE
        rows = read_parquet(directory / file).to_pylist()
        stored = [StoredSample(**{"descriptor": b""} | row | fingerprints[row["sample"]]) for row in rows]
        file = REMOVED_FILE
        removed = [
            StoredSample(**row) for path in directory.glob(file) for row in read_parquet(path).to_pylist()
        ]
    except (InputError, KeyError, TypeError) as error:
        raise InputError(
            f"{location}/{file} is damaged, so the data cannot be checked. "
            "Restore the file, or choose another --out."
        ) from error
    return stored, removed


def read_training_fingerprints(directory: Path) -> Fingerprints:
    """Return the fingerprints of a run or bundle."""
    digests = read_parquet(directory / FINGERPRINT_FILE, ["pixels"])["pixels"].to_pylist()
    fingerprints: dict[str, list[StoredSample]] = {digest: [] for digest in digests}
    if (directory / SAMPLES_FILE).exists():
        stored, removed = read_sample_tables(directory, directory)
        for sample in [*stored, *removed]:
            fingerprints.setdefault(sample.pixels, []).append(sample)
    return fingerprints


def find_training_copies(
    fingerprints: Fingerprints,
    digests: Sequence[str],
    descriptors: Sequence[bytes],
    labels: Sequence[str | None],
) -> list[str]:
    """Return "copy of NAME" or "near copy of NAME" for each copy of a training image, and "" for the rest.

    A near copy counts only with its original's label. With another one, what differs is what a model has
    to notice, such as a scratch, and remembering the original cannot raise the score.
    """
    reasons = [""] * len(digests)
    for row, digest in enumerate(digests):
        if digest in fingerprints:
            reasons[row] = f"copy of {next((s.sample for s in fingerprints[digest]), 'a training image')}"
    # Sorted by digest, so that the result does not depend on the order of the files.
    rows = sorted((row for row, reason in enumerate(reasons) if not reason), key=digests.__getitem__)
    training = [sample for digest in sorted(fingerprints) for sample in fingerprints[digest]]
    if not rows or not training:
        return reasons
    sets = find_near_copies(
        decode_descriptors([descriptors[row] for row in rows] + [sample.descriptor for sample in training]),
        encode_values([labels[row] for row in rows] + [sample.label for sample in training]),
        queries=np.arange(len(rows)),
    )
    originals: dict[tuple[int, str | None], str] = {
        (index, sample.label): sample.sample
        for index, sample in zip(sets[len(rows) :], training, strict=True)
    }
    for index, row in zip(sets, rows, strict=False):
        if original := originals.get((index, labels[row])):
            reasons[row] = f"near copy of {original}"
    return reasons
