"""The metadata and thumbnails of decoded files, stored so that a repeated command decodes none of them."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from itertools import batched
from pathlib import Path

import numpy as np
import pyarrow as pa

from tasks.data.metadata import SampleFormat, SampleMetadata, read_sample
from tasks.data.resize import Shape
from tasks.discovery.containers.staging import restore_paths
from tasks.formats.pixels import Pixels
from tasks.io.parquet import read_parquet, write_parquet
from tasks.runtime.errors import InputError
from tasks.runtime.parallel import map_in_processes

type DecodingResult = tuple[SampleMetadata, list[Pixels]] | str  # The result of `read_sample`.

_COLUMNS = "key", "description", "pixels"
_SHARD_SAMPLE_COUNT = 4096


class SampleCache:
    """An entry applies while its files keep their path, size, and modification and change times."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._entries: dict[bytes, tuple[str, list[bytes]]] = {}
        self._used_keys: set[bytes] = set()
        self._keys_by_shard: dict[Path, set[bytes]] = {}
        for path in directory.glob(f"samples-{'[0-9a-f]' * 16}.parquet"):
            with suppress(InputError):  # The files of a damaged shard are decoded again.
                keys, *values = read_parquet(path, _COLUMNS).to_pydict().values()
                self._entries.update(zip(keys, zip(*values, strict=True), strict=True))
                self._keys_by_shard[path] = set(keys)

    def read_samples(
        self, shapes: Sequence[Shape], files: Sequence[Sequence[str]]
    ) -> Iterator[DecodingResult]:
        """Yield `read_sample` for the files of each sample, decoding only those that have no entry."""
        prefix = repr((version("ensemble-search"), SampleMetadata._fields, shapes))
        keys = [_compute_key(prefix, paths) for paths in files]
        self._used_keys.update(keys)
        is_cached = [key in self._entries for key in keys]
        missing_files = [paths for paths, has_entry in zip(files, is_cached, strict=True) if not has_entry]
        decoded = map_in_processes(partial(read_sample, shapes), missing_files)
        for key, has_entry in zip(keys, is_cached, strict=True):
            result = _deserialize(*self._entries[key]) if has_entry else next(decoded)
            if not has_entry and not isinstance(result, str):
                self._entries[key] = _serialize(*result)
            yield result
        next(decoded, None)  # Ends the worker processes.

    def save_and_release(self) -> None:
        """Store only the entries that this command has used, and free the memory of all entries."""
        unsaved_keys = self._used_keys & self._entries.keys()
        for path, shard_keys in self._keys_by_shard.items():
            if shard_keys <= self._used_keys:
                unsaved_keys -= shard_keys
            else:
                path.unlink(missing_ok=True)
        for keys in batched(unsaved_keys, _SHARD_SAMPLE_COUNT, strict=False):
            columns = keys, *zip(*map(self._entries.__getitem__, keys), strict=True)
            path = self._directory / f"samples-{secrets.token_hex(8)}.parquet"
            write_parquet(path, pa.table(list(map(list, columns)), _COLUMNS))
        self._entries.clear()


def _compute_key(prefix: str, paths: Sequence[str]) -> bytes:
    signatures: list[object] = []
    for path in paths:
        if restore_paths(path) != path and os.path.isfile(path):  # noqa: PTH113
            # A member of an archive has a new path and new times in each command.
            signatures.append((Path(path).suffix, hashlib.sha256(Path(path).read_bytes()).digest()))
            continue
        # A directory, such as a Zarr store, changes with any file in it. Decoding reports a missing file.
        contents = sorted(Path(path).rglob("*")) if os.path.isdir(path) else []  # noqa: PTH112
        with suppress(OSError):
            for status in map(os.stat, [path, *map(str, contents)]):
                signatures.append(
                    (path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                )
    return hashlib.sha256(ascii((prefix, signatures)).encode()).digest()[:16]


def _serialize(metadata: SampleMetadata, stacks: list[Pixels]) -> tuple[str, list[bytes]]:
    layouts = [(stack.dtype.str, stack.shape) for stack in stacks]
    return json.dumps([metadata, layouts], default=np.ndarray.tolist), [stack.tobytes() for stack in stacks]


def _deserialize(description: str, contents: list[bytes]) -> DecodingResult:
    fields, layouts = json.loads(description)
    metadata = SampleMetadata(*fields)
    metadata = metadata._replace(
        format=SampleFormat(*metadata.format),
        size=(metadata.size[0], metadata.size[1]),
        ranges=None if metadata.ranges is None else np.array(metadata.ranges, np.float32),
    )
    pairs = zip(contents, layouts, strict=True)
    return metadata, [np.frombuffer(content, dtype).reshape(shape) for content, (dtype, shape) in pairs]
