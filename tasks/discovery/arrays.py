"""Staging in-memory arrays as files, so that they use the same code path as all other samples."""

import re
import tempfile
from collections.abc import Collection, Generator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import ArrayLike, NDArray

from tasks.runtime.errors import InputError
from tasks.runtime.text import format_list


def has_paths(samples: Collection[object]) -> bool:
    return len(samples) > 0 and all(isinstance(sample, str | PathLike) for sample in samples)


@contextmanager
def stage_arrays(
    samples: Collection[ArrayLike | PathLike[str]], **columns: Collection[object] | None
) -> Generator[Path]:
    """Yield the path of a temporary label table of `samples`, arrays or paths, with `columns` as text.

    In an InputError raised inside the block, each staged file's path is replaced by the sample's index.
    """
    is_path_list = has_paths(samples)
    if (
        not is_path_list
        and isinstance(samples, np.ndarray)
        and (samples.ndim < 3 or samples.shape[2:] in ((1,), (3,), (4,)))
    ):
        raise InputError(
            f"An array of shape {samples.shape} is not a list of images. For one image, pass [image]."
        )
    if not len(samples):
        raise InputError("There are no samples. Pass one array for each image or stack.")
    table = {"path": [f"{index:07}.npy" for index in range(len(samples))]}
    if is_path_list:
        table["path"] = [str(Path(str(path)).absolute()) for path in samples]
        if missing_paths := [path for path in table["path"] if not Path(path).exists()]:
            raise InputError(f"Not found: {format_list(missing_paths)}. Correct the paths.")
    for name, values in columns.items():
        if values is not None:
            if len(values) != len(samples):
                raise InputError(
                    f"There are {len(samples):,} samples, but {len(values):,} {name}s. "
                    f"Pass one {name} per sample."
                )
            # NaN is the one value that differs from itself.
            if missing := [
                row
                for row, value in enumerate(values)
                if value is None or str(value) == "<NA>" or value != value
            ]:
                raise InputError(f"Sample {missing[0]} has no {name}. Give each sample one.")
            table[name] = list(map(str, values))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        for index, sample in enumerate([] if is_path_list else samples):
            np.save(
                Path(temporary_directory, table["path"][index]),
                _convert_to_array(sample, index),
                allow_pickle=False,
            )
        pq.write_table(pa.table(table), table_path := Path(temporary_directory, "samples.parquet"))
        try:
            yield table_path
        except InputError as error:
            error.args = (
                re.sub(rf"{re.escape(temporary_directory)}.0*(\d+)\.npy", r"Sample \1", str(error)),
            )
            raise


def _convert_to_array(sample: object, index: int) -> NDArray[np.generic]:
    with suppress(ValueError):  # Rows of unequal length.
        array = np.asarray(sample)
        if array.dtype.kind in "buif" and array.ndim in (2, 3) and array.size:
            return array
    raise InputError(
        f"Sample {index} is not a numeric array with the shape (height, width), (height, width, 3) "
        "or (frames, height, width). For files, pass only paths."
    )
