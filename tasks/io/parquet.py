"""Parquet files that are written atomically, with page checksums."""

from collections.abc import Generator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tasks.io.atomic import write_atomic
from tasks.io.output_kinds import PARQUET_TAG
from tasks.runtime.errors import InputError


def write_parquet(path: Path, table: pa.Table) -> None:
    """Write `table` to `path` atomically, with page checksums and the tag of an output."""
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, table.schema, write_page_checksum=True) as writer:
        writer.write_table(table)
        # Outside the schema, so that a table that a user reads, edits and writes again has no tag.
        writer.add_key_value_metadata({PARQUET_TAG: b""})
    write_atomic(path, sink.getvalue().to_pybytes())


@contextmanager
def open_parquet(
    path: Path, dictionary_columns: Sequence[str] = (), *, remedy: str = "Restore or remove it."
) -> Generator[pq.ParquetFile]:
    """Yield the file, whose reads verify page checksums. Any failure to read raises InputError."""
    try:
        if dictionary_columns:
            names = pq.read_schema(path).names
            dictionary_columns = [name for name in dictionary_columns if name in names]
        with pq.ParquetFile(
            path,
            read_dictionary=dictionary_columns,
            buffer_size=2**20,
            pre_buffer=False,
            page_checksum_verification=True,
        ) as file:
            yield file
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise InputError(f"{path} is damaged or missing: {error}. {remedy}") from None


def read_parquet(path: Path, columns: Sequence[str] | None = None) -> pa.Table:
    with open_parquet(path) as file:
        table = file.read(columns, use_threads=False)
        if table.num_rows != file.metadata.num_rows:
            raise ValueError(f"it has {table.num_rows} rows; expected {file.metadata.num_rows}")
        return table.select(columns) if columns else table
