"""Listing samples and their labels from a label table."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tasks.discovery.derived_images import MASK_PATTERN
from tasks.discovery.exclusion import EXCLUDED_REASON
from tasks.discovery.label_tables.columns import EXPECTED_HEADERS, Columns, choose_columns, resolve_column
from tasks.discovery.label_tables.labels import get_comparison_key, read_label
from tasks.discovery.label_tables.path_resolver import PathResolver
from tasks.discovery.multi_file import complete_ome_sets
from tasks.discovery.sample import UNLABELLED_REASON, Diagnostics, Listing, Sample
from tasks.discovery.sources import get_source_rank
from tasks.discovery.splits import get_split_kind
from tasks.discovery.walk import is_image_name, list_image_files
from tasks.formats.derived import is_mask
from tasks.io.tables import Table, read_table
from tasks.runtime.errors import InputError
from tasks.runtime.text import (
    compile_pattern,
    find_majority,
    format_list,
    get_first_capture,
    normalize_unicode,
)

_TYPE_PATTERN = re.compile(
    r"(?i)\[[tf]\]|#q2:types|[\[<(]?(?:str|string|text|chr|char|character|varchar(?:\(\d+\))?|object|"
    r"categorical|category|factor|fct|discrete|continuous|nominal|numeric|number|num|dbl|double|real|"
    r"u?int\d*|integer|float\d*|bool|boolean|logical|lgl|date|datetime)[\]>)]?"
)

type Row = dict[str, str]


def read_label_table(path: Path, listing: Listing) -> Table:
    layout = listing.layout
    options = [layout.label_column or "", layout.path_column or "", layout.labels or ""]
    return read_table(
        path, [*EXPECTED_HEADERS, *filter(None, [*options, *",".join(options).split(",")])], is_image_name
    )


def list_table_samples(table: Table, directory: Path, listing: Listing) -> list[Sample]:
    """Return the samples that `table` lists under --images or `directory`. Invalid rows are problems."""
    layout = listing.layout
    diagnostics = listing.diagnostics
    table = _skip_type_row(table, diagnostics)
    columns = choose_columns(table, listing)
    root = layout.images or directory
    if not root.is_dir():
        raise InputError(f"--images {root} is not a directory. Pass the directory of the images.")
    resolver = PathResolver(root, layout)
    diagnostics.skipped |= {
        f"{table.path}, line {line}": "above the header" for line in table.title_line_numbers
    }

    def resolve_row(row: Row) -> list[Sample]:
        parts = []
        for column in columns.paths:
            row_directory = row[columns.directories[column]] if column in columns.directories else ""
            if part := resolver.resolve_cell(_get_required_cell(row, column), row_directory, row.values()):
                parts.append(part)
        if len(parts) > 1:
            return [Sample(parts[0].id, tuple(path for part in parts for path in part.files))]
        if parts and parts[0].is_directory and layout.subfolders == "images":
            name = parts[0].id
            return [
                Sample(f"{name}/{normalize_unicode(path.name)}", (path,), group=name)
                for path in parts[0].files
            ]
        return complete_ome_sets(parts, diagnostics) or parts

    samples = parse_rows(table, columns, resolve_row, listing)
    if listing.is_training and len(columns.paths) > 1 and not layout.path_column:
        _check_mask_columns(table, columns.paths, samples)
    return samples


def _check_mask_columns(table: Table, columns: list[str], samples: list[Sample]) -> None:
    """Raise InputError if some of the path `columns` hold masks, by their headers or their pixels."""
    probes = [sample for sample in samples[:: max(1, len(samples) // 5)] if sample.channels]
    masks = [
        name
        for index, name in enumerate(columns)
        if MASK_PATTERN.search(name.lower())
        or find_majority([is_mask(sample.files[index]) for sample in probes])
    ]
    if masks and (others := [name for name in columns if name not in masks]):
        raise InputError(
            f"{table.path} has several columns of files, of which {format_list(masks)} may hold masks. "
            f"To omit them, pass --path-column '{','.join(others)}'. To use all as channels, pass "
            f"--path-column '{','.join(columns)}'."
        )


def _compile_conditions(table: Table, listing: Listing) -> Callable[[Row], bool]:
    """Return the predicate of --where. Values of one column are alternatives, and all columns must match."""
    allowed: dict[str, set[str]] = defaultdict(set)
    forbidden: set[tuple[str, str]] = set()
    for condition in listing.layout.where or listing.training.where:
        if condition == "none":
            continue
        if not (match := re.fullmatch(r"(.+?)(!?)=(.*)", normalize_unicode(condition))):
            raise InputError(f"--where '{condition}' is not COLUMN=VALUE or COLUMN!=VALUE.")
        if not (listing.layout.where or table.find_columns(match[1])):
            continue
        column = resolve_column(table, match[1].strip(), "--where")
        cells = dict.fromkeys(map(normalize_unicode, table.columns[column]))
        matches = {cell for cell in cells if get_comparison_key(cell) == get_comparison_key(match[3])}
        if match[2]:
            forbidden |= {(column, cell) for cell in matches}
        elif matches or listing.labelled or listing.layout.where:
            allowed[column] |= matches
        if listing.layout.where and not matches:
            listing.diagnostics.notes.append(
                f"--where '{condition}': {table.path} has only {format_list(map(repr, cells), 10)}."
            )
    return lambda row: (
        forbidden.isdisjoint(row.items()) and all(row[name] in allowed[name] for name in allowed)
    )


def _skip_type_row(table: Table, diagnostics: Diagnostics) -> Table:
    """Return `table` without its first row if that holds the types of the columns."""
    first_cells = [cells[0] for cells in table.columns.values() if cells and cells[0]]
    if not first_cells or not all(map(_TYPE_PATTERN.fullmatch, first_cells)):
        return table
    diagnostics.skipped[f"{table.path}, line {table.line_numbers[0]}"] = "the types of the columns"
    columns = {name: cells[1:] for name, cells in table.columns.items()}
    return replace(table, columns=columns, line_numbers=table.line_numbers[1:])


def parse_rows(
    table: Table, columns: Columns, resolve_row: Callable[[Row], list[Sample]], listing: Listing
) -> list[Sample]:
    """Return the samples of the valid rows. `resolve_row` returns their files, or [] if they are excluded."""
    labelled = listing.labelled
    skipped = listing.diagnostics.skipped
    is_selected = _compile_conditions(table, listing)
    pattern = (
        listing.layout.labels and not columns.labels and compile_pattern("--labels", listing.layout.labels)
    )
    rows_by_id: dict[str, tuple[int, Sample]] = {}
    for line, *cells in zip(table.line_numbers, *table.columns.values(), strict=True):
        row = dict(zip(table.columns, map(normalize_unicode, cells), strict=True))
        location = f"{table.path}, {table.row_noun} {line}"
        if not is_selected(row):
            skipped[location] = "does not match --where"
            continue
        try:
            label = read_label(row, columns.labels, is_strict=labelled)
            if labelled and not (label or pattern):
                skipped[location] = UNLABELLED_REASON
                continue
            split = _get_required_cell(row, columns.split) if columns.split and labelled else None
            is_fold_required = labelled and get_split_kind(split or "") != "test"
            fold = _get_required_cell(row, columns.fold) if columns.fold and is_fold_required else None
            if not (samples := resolve_row(row)):
                skipped[location] = EXCLUDED_REASON
            for sample in samples:
                if pattern and not (label := get_first_capture(pattern.search(sample.id))) and labelled:
                    raise InputError(
                        f"--labels '{pattern.pattern}' is no column and does not match {sample.id}."
                    )
                channels = tuple(columns.paths) if len(columns.paths) == len(sample.files) > 1 else ()
                sample = replace(sample, label=label, fold=fold, split=split, channels=channels, cells=row)
                first_line, first = rows_by_id.setdefault(sample.id, (line, sample))
                sources = (
                    [name for name in row if get_source_rank(name) is not None] if line != first_line else []
                )
                if sample != first or any(row[name] != (first.cells or row)[name] for name in sources):
                    raise InputError(
                        f"{sample.id} is also on {table.row_noun} {first_line}, with other values. Keep one "
                        "row, or select rows with --where."
                    )
                if line != first_line:
                    skipped[location] = "names the same sample as an earlier row"
        except InputError as error:
            listing.diagnostics.problems.append(f"{location}: {error}")
    return [sample for _, sample in rows_by_id.values()]


def _get_required_cell(row: Row, column: str) -> str:
    if not row[column]:
        raise InputError(f"the {column!r} cell is empty. Fill it in, or omit such rows: --where '{column}!='")
    return row[column]


def record_unlisted_files(samples: list[Sample], diagnostics: Diagnostics) -> None:
    """Record the images next to the listed ones that no row names."""
    listed_paths = {path for sample in samples for path in sample.files}
    for directory in sorted({path.parent for path in listed_paths}):
        for sibling in list_image_files(directory, Diagnostics(), recursive=False):
            if sibling.files[0] not in listed_paths:
                diagnostics.skipped.setdefault(str(sibling.display_path), "not in the label table")
