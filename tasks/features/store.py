"""The features of one extractor, in shards that are keyed by each image's pixels.

A shard is written once under a unique name, so a killed extraction keeps every shard that it finished.
"""

import hashlib
import secrets
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from tasks.formats.encoding import Encoding
from tasks.io.atomic import write_atomic
from tasks.models.checkpoint import Arrays, read_candidate, serialize_checkpoint
from tasks.recipe import Candidate
from tasks.runtime.errors import InputError

type Features = NDArray[np.float32]  # (samples, orientations, views, features)

FEATURES_DIRECTORY = "features"
MAX_TUNED_VALUE_COUNT = 2**14  # Of one sample and fold model. Larger test features are not stored.


def get_test_variant(candidate: Candidate, fold: int | None = None) -> str:
    """Return the variant of test features, which are computed in float32. A fine-tuned fold has its own."""
    return "test" if candidate.recipe.frozen else f"test{candidate.name}/{fold}"


class FeatureStore:
    def __init__(
        self, run_path: Path, candidate: Candidate, encoding: Encoding, weights_digest: str, variant: str = ""
    ) -> None:
        """Open the features of `candidate`, which it shares with those that differ only in heads or seed.

        Shards that were computed with weights other than `weights_digest` are ignored.
        """
        self._directory = run_path / FEATURES_DIRECTORY
        self._candidate = candidate
        self._weights_digest = np.frombuffer(weights_digest.encode(), np.uint8)
        key = candidate.extractor_key + variant + encoding.model_dump_json()
        digest = hashlib.sha256(key.encode()).hexdigest()[:8]
        size = candidate.recipe.input_size
        self._stem = f"{candidate.colorization}-{candidate.backbone_stem}-{size}px-{digest}"

    def find_missing_rows(self, digests: Sequence[str]) -> NDArray[np.int64]:
        """Return the indices of the pixel digests that no intact shard holds."""
        return np.flatnonzero([digest not in self._locations for digest in digests])

    def write_shard(self, digests: Sequence[str], features: Features) -> None:
        keys = np.frombuffer("".join(digests).encode(), np.uint8).reshape(len(features), -1)
        arrays: Arrays = {"pixels": keys, "features": features, "weights": self._weights_digest}
        path = self._directory / f"{self._stem}-{secrets.token_hex(4)}-features.safetensors"
        write_atomic(path, serialize_checkpoint(self._candidate, arrays))
        vars(self).pop("_locations", None)

    def list_shards(self) -> list[Path]:
        return sorted(self._directory.glob(f"{self._stem}*-features.safetensors"))

    def read_features(self, digests: Sequence[str]) -> Features:
        """Return one row for each of `digests`. Only one shard at a time is in memory beside the result."""
        rows_by_path = defaultdict(list)
        for row, digest in enumerate(digests):
            path, shard_row = self._locations[digest]
            rows_by_path[path].append((row, shard_row))
        features = np.empty(0, np.float32)
        for path, pairs in rows_by_path.items():
            with safe_open(path, "numpy") as shard:
                values = shard.get_tensor("features")
            if not features.size:
                features = np.empty((len(digests), *values.shape[1:]), np.float32)
            rows, shard_rows = np.transpose(pairs)
            features[rows] = values[shard_rows]
        return features

    @cached_property
    def _locations(self) -> dict[str, tuple[Path, int]]:
        """Return the shard and the row of each pixel digest."""
        locations: dict[str, tuple[Path, int]] = {}
        for path in self.list_shards():
            locations |= {digest: (path, row) for row, digest in enumerate(self._read_digests(path))}
        return locations

    def _read_digests(self, path: Path) -> list[str]:
        """Return the pixel digests of a shard, or none if it is damaged or from other weights."""
        try:
            read_candidate(path)
        except InputError:
            return []
        with safe_open(path, "numpy") as shard:
            names = shard.keys()
            # Format 2 stored no digest of the weights.
            weights_digest = shard.get_tensor("weights") if "weights" in names else self._weights_digest
            if not (
                {"pixels", "features"} <= {*names} and np.array_equal(weights_digest, self._weights_digest)
            ):
                return []
            return [key.tobytes().decode(errors="replace") for key in shard.get_tensor("pixels")]
