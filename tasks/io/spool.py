"""Out-of-core arrays: data larger than `MAX_IN_MEMORY_BYTES` is stored in a temporary file."""

import math
import tempfile
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

MAX_IN_MEMORY_BYTES = 2**27


class ArrayHandle(NamedTuple):
    """The location and layout of one array in a `Spool`."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]


class Spool:
    """A buffer that stores arrays until their final order is known."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(MAX_IN_MEMORY_BYTES)  # noqa: SIM115
        self._end_offset = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def write_array(self, array: NDArray[np.generic]) -> ArrayHandle:
        """Append `array` and return the handle with which to read it."""
        handle = ArrayHandle(self._file.seek(self._end_offset), array.shape, array.dtype)
        self._end_offset += self._file.write(np.ascontiguousarray(array).data)
        return handle

    def read_array(self, handle: ArrayHandle) -> NDArray[np.generic]:
        """Return the read-only array that `handle` refers to."""
        self._file.seek(handle.offset)
        content = self._file.read(math.prod(handle.shape) * handle.dtype.itemsize)
        return np.frombuffer(content, handle.dtype).reshape(handle.shape)


def concatenate_out_of_core[T: np.generic](parts: Iterable[NDArray[T]], row_count: int) -> NDArray[T]:
    """Concatenate `parts`, which have `row_count` rows in total, loading one part at a time.

    A result larger than `MAX_IN_MEMORY_BYTES` is memory-mapped.
    """
    parts = iter(parts)
    first_part = next(parts)
    parts = chain([first_part], parts)
    shape = (row_count, *first_part.shape[1:])
    if row_count * first_part[0].nbytes <= MAX_IN_MEMORY_BYTES:
        result = np.empty(shape, first_part.dtype)
        start = 0
        for part in parts:
            result[start : start + len(part)] = part
            start += len(part)
        return result
    # Write before mapping: on a full disk, a write raises OSError but a mapping crashes the process.
    with tempfile.TemporaryFile() as file:
        file.writelines(np.ascontiguousarray(part).data for part in parts)
        file.flush()
        return np.asarray(np.memmap(file, first_part.dtype, "r", shape=shape))
