"""Listing samples and their labels from a label table."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tasks.discovery.exclusion import EXCLUDED_REASON, compile_exclusion
from tasks.discovery.label_tables.columns import EXPECTED_HEADERS, Columns, choose_columns
from tasks.discovery.label_tables.labels import decode_one_hot
from tasks.discovery.label_tables.path_resolver import PathResolver
from tasks.discovery.layout import Layout
from tasks.discovery.multi_file import complete_ome_sets
from tasks.discovery.sample import SPLIT_NAMES, Diagnostics, Sample
from tasks.discovery.walk import is_image_name, list_image_files
from tasks.io.tables import Table, read_table
from tasks.runtime.errors import InputError
from tasks.runtime.text import format_list, normalize_unicode

_TYPE_PATTERN = re.compile(
    r"(?i)\[[tf]\]|#q2:types|[\[<(]?(?:str|string|text|chr|char|character|varchar(?:\(\d+\))?|object|"
    r"categorical|category|factor|fct|discrete|continuous|nominal|numeric|number|num|dbl|double|real|"
    r"u?int\d*|integer|float\d*|bool|boolean|logical|lgl|date|datetime)[\]>)]?"
)

type Row = dict[str, str]


def list_table_samples(
    table_path: Path, layout: Layout, diagnostics: Diagnostics, *, labelled: bool
) -> list[Sample]:
    """Return the samples that the label table lists. Invalid rows are recorded in `diagnostics`."""
    configured_headers = f"{layout.label_column or ''},{layout.path_column or ''}".split(",")
    expected_headers = [*EXPECTED_HEADERS, *filter(None, [layout.label_column, *configured_headers])]
    table = _skip_type_row(read_table(table_path, expected_headers, is_image_name), diagnostics)
    columns = choose_columns(table, layout, diagnostics, labelled=labelled)
    root = layout.images or table_path.parent
    if not root.is_dir():
        raise InputError(f"--images {root} is not a directory. Pass the directory of the images.")
    resolver = PathResolver(root, layout.stack, compile_exclusion(layout.exclude))
    diagnostics.skipped |= {
        f"{table_path}, line {line}": "above the header" for line in table.title_line_numbers
    }

    def resolve_row(row: Row) -> Sample | None:
        resolved = []
        for column in columns.paths:
            directory = row[columns.directories[column]] if column in columns.directories else ""
            resolved.append(resolver.resolve_cell(_get_required_cell(row, column), directory))
        parts = list(filter(None, resolved))
        if len(parts) > 1:
            return Sample(parts[0].id, tuple(path for part in parts for path in part.files))
        return next(iter(complete_ome_sets(parts, diagnostics) or parts), None)

    samples = parse_rows(table, columns, resolve_row, diagnostics, labelled=labelled)
    _record_unlisted_files(samples, diagnostics)
    return samples


def _skip_type_row(table: Table, diagnostics: Diagnostics) -> Table:
    """Return `table` without its first row if that holds the types of the columns."""
    first_cells = [cells[0] for cells in table.columns.values() if cells and cells[0]]
    if not first_cells or not all(map(_TYPE_PATTERN.fullmatch, first_cells)):
        return table
    diagnostics.skipped[f"{table.path}, line {table.line_numbers[0]}"] = "the types of the columns"
    columns = {name: cells[1:] for name, cells in table.columns.items()}
    return replace(table, columns=columns, line_numbers=table.line_numbers[1:])


def parse_rows(
    table: Table,
    columns: Columns,
    resolve_row: Callable[[Row], Sample | None],
    diagnostics: Diagnostics,
    *,
    labelled: bool,
) -> list[Sample]:
    """Return the sample of each valid row. `resolve_row` returns its files, or None if it is excluded."""
    rows_by_id: dict[str, tuple[int, Sample]] = {}
    for line, *cells in zip(table.line_numbers, *table.columns.values(), strict=True):
        row = dict(zip(table.columns, map(normalize_unicode, cells), strict=True))
        location = f"{table.path}, {table.row_noun} {line}"
        try:
            if (sample := resolve_row(row)) is None:
                diagnostics.skipped[location] = EXCLUDED_REASON
                continue
            sample = _annotate_sample(sample, row, columns, labelled=labelled)
            first_line, first_sample = rows_by_id.setdefault(sample.id, (line, sample))
            if sample != first_sample:
                raise InputError(
                    f"{sample.id} is also on {table.row_noun} {first_line}, with other values. Keep one row."
                )
            if line != first_line:
                diagnostics.skipped[location] = "names the same sample as an earlier row"
        except InputError as error:
            diagnostics.problems.append(f"{location}: {error}")

    samples = [sample for _, sample in rows_by_id.values()]
    if labelled:
        for role in ("label", "group", "fold"):
            values = {getattr(sample, role) for sample in samples}
            diagnostics.problems += _find_spelling_conflicts(table.path, role, values)
    return samples


def _get_required_cell(row: Row, column: str) -> str:
    if not row[column]:
        raise InputError(f"the {column!r} cell is empty. Fill it in or remove the row.")
    return row[column]


def _annotate_sample(sample: Sample, row: Row, columns: Columns, *, labelled: bool) -> Sample:
    def get_cell(column: str | None, *, is_required: bool) -> str | None:
        if column is None:
            return None
        return _get_required_cell(row, column) if is_required else row[column] or None

    if len(columns.labels) > 1:
        label = decode_one_hot(row, columns.labels, is_required=labelled)
    else:
        label = get_cell(next(iter(columns.labels), None), is_required=labelled)
    split = get_cell(columns.split, is_required=labelled) or "train"
    if labelled and split.lower() not in SPLIT_NAMES:
        raise InputError(f"the split {split!r} is not train, val or test. Correct it or remove the row.")
    is_test = SPLIT_NAMES.get(split.lower()) == "test"
    group = get_cell(columns.group, is_required=labelled and not columns.is_group_inferred)
    if columns.group and columns.is_group_inferred:
        group = group or sample.id  # A sample of unknown source is a group of its own.
    return replace(
        sample,
        label=label,
        group=group,
        fold=get_cell(columns.fold, is_required=labelled and not is_test),
        is_test=is_test,
    )


def _find_spelling_conflicts(table_path: Path, role: str, values: set[str | None]) -> list[str]:
    """Return a problem for each set of `values` that differ only in case, whitespace or a ".0" suffix.

    Such a typing error would otherwise split a class, or let one patient span folds.
    """
    spellings = defaultdict(list)
    for value in sorted(filter(None, values)):
        normalized = re.sub(r"^(\d+)[.,]0$", r"\1", " ".join(value.split()))
        # Case can be significant in values of one or two characters, such as alleles.
        spellings[normalized.casefold() if len(normalized) > 2 else normalized].append(repr(value))
    return [
        f"{table_path} has {role}s that differ only in case, whitespace or number format: "
        f"{format_list(variants)}. Use one spelling, or rename one value."
        for variants in spellings.values()
        if len(variants) > 1
    ]


def _record_unlisted_files(samples: list[Sample], diagnostics: Diagnostics) -> None:
    listed_paths = {path for sample in samples for path in sample.files}
    for directory in sorted({path.parent for path in listed_paths}):
        for sibling in list_image_files(directory, Diagnostics(), recursive=False):
            if sibling.files[0] not in listed_paths:
                diagnostics.skipped[str(sibling.display_path)] = "not in the label table"
