"""Listing the samples of Parquet files with embedded images, as Hugging Face datasets writes them."""

import json
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING
from urllib.parse import quote

from tasks.discovery.containers.staging import check_expansion, create_staging_directory, get_expansion_limit
from tasks.discovery.exclusion import skip_excluded_ids
from tasks.discovery.label_tables.columns import choose_columns
from tasks.discovery.label_tables.rows import parse_rows
from tasks.discovery.layout import Layout
from tasks.discovery.sample import Listing, Sample
from tasks.discovery.walk import is_image_name
from tasks.io.tables import Table, format_cell
from tasks.runtime.errors import InputError
from tasks.runtime.text import format_list, normalize_unicode

if TYPE_CHECKING:
    import pyarrow.parquet as pq


def has_embedded_images(path: Path, layout: Layout) -> bool:
    """Return whether a Parquet file has images, and --path-column does not select a column of paths."""
    with _open_parquet(path) as file:
        image_columns = _list_image_columns(file)
        return bool(image_columns) and layout.path_column not in {*file.schema_arrow.names} - {*image_columns}


def _list_image_columns(file: pq.ParquetFile) -> list[str]:
    """Return the columns of a Parquet file that hold encoded images."""
    types = {field.name: str(field.type) for field in file.schema_arrow}
    return [
        name
        for name, type_name in types.items()
        if re.match(r"struct<(?:.*, )?bytes: (?:large_)?binary", type_name)
        or (type_name in ("binary", "large_binary") and re.search("(?i)image|img|png|jpe?g|bytes", name))
    ]


@contextmanager
def _open_parquet(path: Path) -> Generator[pq.ParquetFile]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} cannot be read as Parquet ({error}). Write it again.") from None


def list_parquet_samples(path: Path, listing: Listing) -> list[Sample]:
    """Return the samples of one shard. An id is the stored path if those are unique, or the row's index."""
    directory = create_staging_directory(path)
    with _open_parquet(path) as file:
        image_columns = _list_image_columns(file)
        option = listing.layout.path_column
        if not option and set((listing.training.path_column or "").split(",")) <= set(image_columns):
            option = listing.training.path_column
        selected = [name.strip() for name in option.split(",")] if option else image_columns
        if not set(selected) <= set(image_columns) or (len(selected) > 1 and not option):
            raise InputError(
                f"{path} has images in the columns {format_list(image_columns, 10)}. "
                "Name one with --path-column, or one for each channel: --path-column a,b"
            )
        metadata = file.metadata
        row_groups = map(metadata.row_group, range(metadata.num_row_groups))
        check_expansion(
            path, directory, metadata.num_rows, sum(group.total_byte_size for group in row_groups)
        )
        text_columns = [field.name for field in file.schema_arrow if "binary" not in str(field.type)]
        values: dict[str, list[object]] = {name: [] for name in text_columns}
        names = []
        files = []
        for index, row in enumerate(_iter_rows(path, file, [*selected, *text_columns], directory)):
            images = [_extract_image(row[column], column, index, directory) for column in selected]
            names.append(images[0][0])
            files.append(tuple(image_path for _, image_path in images))
            for name in text_columns:
                values[name].append(row[name])
        columns = {name: _format_column(values[name], _read_class_names(file, name)) for name in values}
    row_indices = range(len(names))
    ids = names if len(set(names) - {""}) == len(names) else list(map(str, row_indices))
    samples = dict(zip(ids, map(Sample, ids, files, strict=True), strict=True))
    table = Table(path, columns | dict.fromkeys(selected, ids), list(row_indices), [], row_noun="row")
    roles = choose_columns(table, listing, selected)
    listed = parse_rows(table, roles, lambda row: [samples[row[selected[0]]]], listing)
    return skip_excluded_ids(path, listed, listing)


def _iter_rows(
    path: Path, file: pq.ParquetFile, columns: list[str], directory: Path
) -> Iterator[dict[str, object]]:
    """Yield one row at a time, and raise InputError when their total size exceeds the limit.

    Dictionary encoding can repeat one large value in every row, which the declared size does not show.
    """
    byte_count = 0
    limit = get_expansion_limit(path)
    for batch in file.iter_batches(1, columns=columns, use_threads=False):
        if (byte_count := byte_count + batch.nbytes) > limit:
            check_expansion(path, directory, 0, byte_count)
        yield from batch.to_pylist()


def _extract_image(cell: object, column: str, index: int, directory: Path) -> tuple[str, Path]:
    """Write the image of row `index` into `directory`, and return its stored path and the file."""
    content, stored_path = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
    if not isinstance(content, bytes):
        raise InputError(
            f"{directory}, row {index}: the {column!r} cell has no image. Embed it or remove the row."
        )
    name = normalize_unicode(format_cell(stored_path))
    suffix = PureWindowsPath(name).suffix if is_image_name(name) else ""
    path = directory / f"{quote(column, safe='')}-row-{index}{suffix}"
    with path.open("xb") as file:
        file.write(content)
    return name, path


def _read_class_names(file: pq.ParquetFile, column: str) -> list[str]:
    """Return the names of a ClassLabel column, or [] for any other column."""
    try:
        features = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        return list(map(str, features[column]["names"]))
    except KeyError, TypeError, ValueError:
        return []


def _format_column(values: list[object], class_names: list[str]) -> list[str]:
    """Return `values` as text. An index without a class name, such as -1, is an empty cell."""
    cells = list(map(format_cell, values))
    if set(cells) == {"-1"}:  # An unlabelled split.
        return [""] * len(cells)
    if not class_names or not all(isinstance(value, int | None) for value in values):
        return cells
    names = {str(index): name for index, name in enumerate(class_names)}
    return [names.get(cell, "") for cell in cells]
