"""Listing the samples of Parquet files with embedded images, as Hugging Face datasets writes them."""

import json
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from urllib.parse import quote

from pyarrow.parquet import ParquetFile

from tasks.discovery.containers.staging import check_expansion, create_staging_directory, get_expansion_limit
from tasks.discovery.layout import Layout
from tasks.discovery.sample import Listing, Sample
from tasks.discovery.sheets.rows import parse_rows
from tasks.discovery.splits import get_split_kind
from tasks.discovery.walk import is_image_name
from tasks.io.parquet import open_parquet
from tasks.io.tables import Table, format_cell
from tasks.runtime.errors import InputError
from tasks.runtime.text import format_list, normalize_unicode

_IMAGE_PATTERN = re.compile(r"(?i)(: struct<(.*, )?bytes|(image|img|png|jpe?g|bytes)[^:]*): (large_)?binary")


def has_embedded_images(path: Path, layout: Layout) -> bool:
    """Return whether `path` is Parquet with images, and --path-column does not select a column of paths."""
    if path.suffix.lower() != ".parquet":
        return False
    with open_parquet(path) as file:
        image_columns = _list_image_columns(file)
        return bool(image_columns) and layout.path_column not in {*file.schema_arrow.names} - {*image_columns}


def _list_image_columns(file: ParquetFile) -> list[str]:
    return [item.name for item in file.schema_arrow if _IMAGE_PATTERN.search(f"{item.name}: {item.type}")]


def list_parquet_samples(path: Path, listing: Listing) -> list[Sample]:
    """Return the samples of one shard. An id is the stored path if those are unique, or the row's index."""
    directory = create_staging_directory(path)
    with open_parquet(path) as file:
        image_columns = _list_image_columns(file)
        option = listing.layout.path_column
        if not option and set((listing.training.path_column or "").split(",")) <= set(image_columns):
            option = listing.training.path_column
        selected = [name.strip() for name in option.split(",")] if option else image_columns
        if not set(selected) <= set(image_columns) or (len(selected) > 1 and not option):
            raise InputError(
                f"{path} has images in the columns {format_list(image_columns, 10)}. Name one, as in "
                f"--path-column '{image_columns[0]}', or one for each channel: --path-column a,b"
            )
        row_groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
        check_expansion(path, directory, file.metadata.num_rows, sum(g.total_byte_size for g in row_groups))
        text_columns = [item.name for item in file.schema_arrow if "binary" not in str(item.type)]
        cells: dict[str, list[str]] = {name: [] for name in text_columns}
        images = []
        byte_count = 0
        limit = get_expansion_limit(path)
        for index, batch in enumerate(file.iter_batches(1, columns=[*selected, *cells], use_threads=False)):
            # Dictionary encoding can repeat one large value in every row, which the declared size hides.
            if (byte_count := byte_count + batch.nbytes) > limit:
                check_expansion(path, directory, 0, byte_count)
            [row] = batch.to_pylist()
            images.append(dict(_extract_image(row[column], column, index, directory) for column in selected))
            for name, values in cells.items():
                values.append(format_cell(row[name]))
        cells = {name: _name_classes(values, file, name) for name, values in cells.items()}
    names = [next(iter(row.values())) for row in images]
    ids = names if len(set(names) - {""}) == len(names) else list(map(str, range(len(names))))
    samples = {name: [Sample(name, tuple(row))] for name, row in zip(ids, images, strict=True)}
    samples |= {name: [] for name in ids if listing.layout.is_excluded(name)}
    sheet = Table(path, cells | dict.fromkeys(selected, ids), list(range(len(ids))), [], row_noun="row")
    return parse_rows(sheet, selected, lambda row: samples[row[selected[0]]], listing)


def _extract_image(cell: object, column: str, index: int, directory: Path) -> tuple[Path, str]:
    """Write the image of row `index` into `directory`, and return the file and its stored path."""
    content, stored_path = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
    if not isinstance(content, bytes):
        raise InputError(f"{directory}, row {index}: {column!r} has no image. Embed it or remove the row.")
    name = normalize_unicode(format_cell(stored_path))
    suffix = PureWindowsPath(name).suffix if is_image_name(name) else ""
    path = directory / f"{quote(column, safe='')}-row-{index}{suffix}"
    path.write_bytes(content)
    return path, name


def _name_classes(cells: list[str], file: ParquetFile, column: str) -> list[str]:
    """Return `cells` with the names of a ClassLabel column. Its index -1 is an empty cell, as is all -1."""
    with suppress(KeyError, TypeError, ValueError):
        feature = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"][column]
        names = {str(index): str(name) for index, name in enumerate(feature["names"])}
        if names and "int" in str(file.schema_arrow.field(column).type).partition("<")[0]:
            return [names.get(cell, "") for cell in cells]
    return [""] * len(cells) if set(cells) == {"-1"} else cells


def check_shards(root: Path, stems: Collection[str], splits: set[str], layout: Layout) -> None:
    """Raise InputError if shards are missing, or if they belong to several configurations."""
    matches = [match for stem in stems if (match := re.match(r"(.*?)(\d+)-of-(\d{1,5})", stem))]
    for prefix, width, total in {(match[1], len(match[2]), match[3]) for match in matches}:
        numbers = {int(match[2]) for match in matches if match.group(1, 3) == (prefix, total)}
        first = int(int(total) in numbers)  # Some writers count from 1.
        numbers = set(range(first, first + int(total))) - numbers
        names = [f"{prefix}{number:0{width}}-of-{total}" for number in sorted(numbers)]
        if missing := [name for name in names if not layout.is_excluded(f"{name}.parquet")]:
            options = " ".join(f"--exclude '{name}*'" for name in missing[:8])
            raise InputError(
                f"{root} lacks {len(missing):,} of {int(total):,} shards: {format_list(missing)}. Download "
                f"them. To use the others alone, remove -of-{total} from their names, or pass {options}."
            )
    kinds = Counter(map(get_split_kind, splits))
    rivals = sorted(name for name in splits if (kind := get_split_kind(name)) and kinds[kind] > 1)
    if rivals and layout.test_split not in ("none", *splits):
        raise InputError(
            f"{root} has several configurations: {format_list(rivals)}. Pass the directory of one, or omit "
            "the others with --exclude. To train on all, pass --test-split 'none'."
        )
