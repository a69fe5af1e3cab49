"""Reading a pool from a run directory, from Parquet or from a table of probabilities."""

from collections.abc import Collection, Generator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter, ValidationError

from ensemble.arrays import Floats, Ints
from ensemble.artifacts.columns import read_columns
from ensemble.artifacts.paths import LOGITS_DIRECTORY, RUN_FILE, SAMPLES_FILE
from ensemble.artifacts.run_record import find_pending_update
from ensemble.pool.builder import OPTIONAL_COLUMNS, REFIT_COLUMN, REQUIRED_COLUMNS, EncodedColumn, PoolBuilder
from ensemble.pool.pool import Pool
from tasks.io.parquet import open_parquet
from tasks.io.tables import TABLE_SUFFIXES, read_table
from tasks.runtime.errors import InputError

_BATCH_LOGITS = 2**21  # Decoding a batch takes several times the memory of its logits.


def read_pool(path: Path) -> Pool:
    """Return the pool at `path`, with members sorted by name.

    Samples are sorted by name too, except that a run keeps the order of samples.parquet.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a run directory, or a pool as Parquet or CSV.")
    if find_pending_update(path):
        raise InputError(f"An update of {path} was interrupted. Repeat its `ensemble-search run` command.")
    if (path / RUN_FILE).is_file():
        builder = _read_parquet_rows(path / LOGITS_DIRECTORY)
        with _open_table(path / SAMPLES_FILE, ("sample", "label", *OPTIONAL_COLUMNS)) as file:
            pool = builder.build_pool(_encode_batch(file.read().combine_chunks().to_batches()[0], builder))
        return replace(pool, columns=read_columns(path, pool.samples))
    if path.suffix.lower() in TABLE_SUFFIXES - {".parquet"}:
        return _read_table_rows(path).build_pool()
    return _read_parquet_rows(path).build_pool()


def _read_parquet_rows(path: Path) -> PoolBuilder:
    paths = [path] if path.is_file() else sorted(path.glob("[!._]*.parquet"))
    if not paths:
        raise InputError(f"{path} holds no Parquet files of logits. Give a run directory or a pool.")
    builder = None
    for file_path in paths:
        with _open_table(file_path, (*REQUIRED_COLUMNS, "logits")) as file:
            classes = _read_classes(file_path, file)
            builder = builder or PoolBuilder(str(path), classes)
            if sorted(classes) != sorted(builder.classes):
                raise InputError(
                    f"{file_path} has the classes {list(classes)}, but {paths[0]} has "
                    f"{list(builder.classes)}. Use the same classes in every file."
                )
            order = [classes.index(name) for name in builder.classes]
            logit_names = [name for name in ("logits", REFIT_COLUMN) if name in file.schema_arrow.names]
            column_names = [name for name in builder.columns if name in file.schema_arrow.names] + logit_names
            row_count = 0
            for batch in file.iter_batches(max(1, _BATCH_LOGITS // len(classes)), columns=column_names):
                row_count += len(batch)
                codes = _encode_batch(batch, builder)
                logits = (_extract_logits(batch[name], codes, builder) for name in logit_names)
                # Always copy, because Arrow would hold its buffers long after the pool is built.
                builder.add_rows(codes, *(values.take(order, axis=1) for values in logits))
            if row_count != file.metadata.num_rows:
                raise InputError(
                    f"{file_path} is damaged: it has {row_count} rows; expected {file.metadata.num_rows}."
                )
    assert builder
    return builder


@contextmanager
def _open_table(path: Path, required_columns: Collection[str]) -> Generator[pq.ParquetFile]:
    with open_parquet(path, REQUIRED_COLUMNS, remedy="It cannot be read as Parquet logits.") as file:
        if missing := [name for name in required_columns if name not in file.schema_arrow.names]:
            raise InputError(f"{path} has no column {missing[0]!r}. It needs {', '.join(required_columns)}.")
        yield file


def _read_classes(path: Path, file: pq.ParquetFile) -> tuple[str, ...]:
    try:
        names = TypeAdapter(list[str | int]).validate_json(
            (file.metadata.metadata or {}).get(b"classes", b"")
        )
    except ValidationError:
        raise InputError(
            f"{path} needs the schema metadata 'classes': a JSON list of the class names, in logit order."
        ) from None
    return tuple(map(str, names))


def _encode_batch(batch: pa.RecordBatch, builder: PoolBuilder) -> dict[str, Ints]:
    return {
        name: _encode_column(batch[name], column)
        for name, column in builder.columns.items()
        if name in batch.column_names
    }


def _encode_column(cells: pa.Array, column: EncodedColumn) -> Ints:
    # Arrays are converted through DLPack, because Arrow's `to_numpy` spends 0.3 s importing pandas.
    if cells.null_count:
        cells = cells.cast(pa.string()).fill_null("")
    cells = cells.dictionary_encode()
    return column.encode(cells.dictionary.cast(pa.string()).to_pylist()).take(np.from_dlpack(cells.indices))


def _extract_logits(cells: pa.Array, codes: dict[str, Ints], builder: PoolBuilder) -> Floats:
    class_count = len(builder.classes)
    cells = cells.cast(pa.list_(pa.float32()))
    lengths = np.diff(np.from_dlpack(cells.offsets))
    builder.reject_rows(
        lengths != class_count, codes, f"does not have one logit for each of the {class_count} classes"
    )
    values = cells.flatten()
    return np.from_dlpack(values.fill_null(np.nan) if values.null_count else values).reshape(-1, class_count)


def _read_table_rows(path: Path) -> PoolBuilder:
    table = read_table(path, REQUIRED_COLUMNS + OPTIONAL_COLUMNS)
    matching_headers = {name: table.find_columns(name) for name in REQUIRED_COLUMNS + OPTIONAL_COLUMNS}
    for name, headers in matching_headers.items():
        if len(headers) > 1 or (not headers and name in REQUIRED_COLUMNS):
            raise InputError(
                f"{path} needs one column named {name!r}, and has {len(headers)}. A pool has the columns "
                "member, sample, label and one p_<class> for each class."
            )
    headers = [header for header in table.columns if header.lower().startswith("p_")]
    if len(headers) < 2:
        raise InputError(f"{path} needs one p_<class> column for each class, and has {len(headers)}.")
    builder = PoolBuilder(str(path), tuple(header[2:] for header in headers))
    codes = {
        name: builder.columns[name].encode(table.columns[matches[0]])
        for name, matches in matching_headers.items()
        if matches
    }
    probabilities = np.array([list(map(_parse_probability, table.columns[header])) for header in headers]).T
    for header, values in zip(headers, probabilities.T, strict=True):
        if (is_invalid := ~((values >= 0) & (values <= 1 + 1e-6))).any():
            cell = table.columns[header][is_invalid.argmax()]
            line = table.line_numbers[is_invalid.argmax()]
            builder.reject_rows(
                is_invalid, codes, f"has {cell!r} as {header} on line {line}, not a probability from 0 to 1"
            )
    # The tolerance allows for probabilities that are rounded to two decimals.
    has_invalid_sum = np.abs(probabilities.sum(axis=1) - 1) > 0.0051 * len(headers)
    builder.reject_rows(
        has_invalid_sum, codes, f"has probabilities that do not add up to 1 over {', '.join(headers)}"
    )
    with np.errstate(divide="ignore"):
        builder.add_rows(codes, np.log(probabilities).astype(np.float32))
    return builder


def _parse_probability(cell: str) -> float:
    """Return the number in `cell`, or NaN. A comma is a decimal mark, since no probability reaches 1,000."""
    try:
        return float(cell.replace(",", ".").removesuffix("%")) / (100 if cell.endswith("%") else 1)
    except ValueError:
        return np.nan
