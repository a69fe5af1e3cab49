"""Listing samples and their labels from the rows of a sheet."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tasks.discovery.derived_images import MASK_PATTERN
from tasks.discovery.frames import complete_ome_sets
from tasks.discovery.sample import EXCLUDED_REASON, UNLABELLED_REASON, Listing, Sample, select_probes
from tasks.discovery.sheets import columns
from tasks.discovery.sheets.labels import get_comparison_key, read_label
from tasks.discovery.sheets.path_resolver import PathResolver
from tasks.discovery.sources import assign_labels, get_source_rank
from tasks.discovery.splits import EMPTY_SPLIT, get_split_kind
from tasks.formats.derived import is_mask
from tasks.io.tables import Table
from tasks.runtime.errors import InputError
from tasks.runtime.text import find_majority, format_list, normalize_unicode

_TYPE_PATTERN = re.compile(
    r"(?i)\[[tf]\]|#q2:types|[\[<(]?(?:str|string|text|chr|char|character|varchar(?:\(\d+\))?|object|"
    r"categorical|category|factor|fct|discrete|continuous|nominal|numeric|number|num|dbl|double|real|"
    r"u?int\d*|integer|float\d*|bool|boolean|logical|lgl|date|datetime)[\]>)]?"
)

type Row = dict[str, str]


def list_sheet_samples(sheet: Table, directory: Path, listing: Listing) -> list[Sample]:
    """Return the samples that `sheet` lists under --images or `directory`. Invalid rows are problems."""
    layout = listing.layout
    listing.skipped |= {f"{sheet.path}, line {line}": "above the header" for line in sheet.title_line_numbers}
    first_cells = [cells[0] for cells in sheet.columns.values() if cells and cells[0]]
    if first_cells and all(map(_TYPE_PATTERN.fullmatch, first_cells)):
        listing.skipped[f"{sheet.path}, line {sheet.line_numbers[0]}"] = "the types of the columns"
        body = {name: cells[1:] for name, cells in sheet.columns.items()}
        sheet = replace(sheet, columns=body, line_numbers=sheet.line_numbers[1:])
    paths = columns.choose_path_columns(sheet, listing)
    directories = {name: columns.find_directory_column(sheet, name) for name in paths}
    resolver = PathResolver(layout.images or directory, layout)
    split = get_split_kind(sheet.path.stem) or ""

    def resolve_row(row: Row) -> list[Sample]:
        hints = {split, *row.values()}
        parts = [resolver.resolve_cell(_get_cell(row, n), row.get(directories[n], ""), hints) for n in paths]
        parts = [part for part in parts if not layout.is_excluded(part.id)]
        if len(parts) > 1:
            return [Sample(parts[0].id, tuple(path for part in parts for path in part.files))]
        if parts and parts[0].is_directory and layout.subfolders == "images":
            name = parts[0].id
            return [Sample(f"{name}/{normalize_unicode(p.name)}", (p,), group=name) for p in parts[0].files]
        return complete_ome_sets(parts, listing)

    samples = parse_rows(sheet, paths, resolve_row, listing)
    if paths[1:] and not (layout.path_column or columns.find_columns(sheet, listing.training.path_column)):
        _check_channel_columns(sheet, paths, samples)
    return samples


def _check_channel_columns(sheet: Table, paths: list[str], samples: list[Sample]) -> None:
    """Raise InputError if one of the columns `paths` is "the" image, or has the header or pixels of masks."""
    probes = [sample.files for sample in select_probes(samples) if sample.channels]
    images = [
        name
        for index, name in enumerate(paths)
        if not (MASK_PATTERN.search(name.lower()) or find_majority([is_mask(f[index]) for f in probes]))
    ]
    generic_names = [name for name in sheet.find_columns(*columns.PATH_HEADERS) if name in paths]
    images = generic_names[:1] or (images if sheet.has_header else paths[:1])
    if images and (others := [name for name in paths if name not in images]):
        raise InputError(
            f"{sheet.path} has several columns of files, of which {format_list(others)} may hold masks. "
            f"To omit them, pass --path-column '{','.join(images)}'. To use all as channels, pass "
            f"--path-column '{','.join(paths)}'."
        )


def _compile_conditions(sheet: Table, listing: Listing) -> Callable[[Row], bool]:
    """Return the predicate of --where. Values of one column are alternatives, and all columns must match."""
    is_given = bool(listing.layout.where)
    allowed: dict[str, set[str]] = defaultdict(set)
    forbidden: set[tuple[str, str]] = set()
    for condition in sorted({*(listing.layout.where or listing.training.where)} - {"none"}):
        if not (match := re.fullmatch(r"([^=]*[^=<>!])(!?)=(?!=)(.*)", normalize_unicode(condition))):
            raise InputError(f"--where '{condition}' is not COLUMN=VALUE or COLUMN!=VALUE.")
        if not (is_given or columns.find_columns(sheet, match[1])):
            continue
        column = columns.require_columns(sheet, "--where", match[1])[0]
        cells = dict.fromkeys(map(normalize_unicode, sheet.columns[column]))
        matches = {cell for cell in cells if get_comparison_key(cell) == get_comparison_key(match[3])}
        if match[2]:
            forbidden |= {(column, cell) for cell in matches}
        elif matches or listing.labelled or is_given:
            allowed[column] |= matches
        if is_given and not matches:
            values = format_list(map(repr, cells), 10)
            listing.notes.append(f"For {condition}, {sheet.path} has only {values}.")
    return lambda row: forbidden.isdisjoint(row.items()) and all(row[key] in allowed[key] for key in allowed)


def parse_rows(
    sheet: Table, paths: list[str], resolve_row: Callable[[Row], list[Sample]], listing: Listing
) -> list[Sample]:
    """Return the samples of the valid rows. `resolve_row` returns their files, or [] if they are excluded."""
    label_columns, fold_column, split_column = columns.choose_columns(sheet, listing, paths)
    is_selected = _compile_conditions(sheet, listing)
    sources = [name for name in sheet.columns if get_source_rank(name) is not None]
    rows_by_id: dict[str, tuple[int, Sample, Row]] = {}
    for line, *cells in zip(sheet.line_numbers, *sheet.columns.values(), strict=True):
        row = dict(zip(sheet.columns, map(normalize_unicode, cells), strict=True))
        location = f"{sheet.path}, {sheet.row_noun} {line}"
        if not is_selected(row):
            listing.skipped[location] = "does not match --where"
            continue
        try:
            label = read_label(row, label_columns, is_strict=listing.labelled)
            if listing.labelled and label_columns and not label:
                listing.skipped[location] = UNLABELLED_REASON
                continue
            split = row[split_column] or EMPTY_SPLIT if split_column and listing.labelled else None
            is_fold_required = listing.labelled and get_split_kind(split or "") != "test"
            fold = _get_cell(row, fold_column) if fold_column and is_fold_required else None
            if not (samples := resolve_row(row)):
                listing.skipped[location] = EXCLUDED_REASON
            for sample in samples:
                channels = tuple(paths) if len(paths) == len(sample.files) > 1 else ()
                sample = replace(sample, label=label, fold=fold, split=split, channels=channels, cells=row)
                first_line, first, first_row = rows_by_id.setdefault(sample.id, (line, sample, row))
                if sample != first or any(row[name] != first_row[name] for name in sources):
                    raise InputError(
                        f"{sample.id} is also on {sheet.row_noun} {first_line}, with other values. Keep one "
                        "row, or select rows with --where."
                    )
                if line != first_line:
                    listing.skipped[location] = "names the same sample as an earlier row"
        except InputError as error:
            listing.problems.append(f"{location}: {error}")
    return assign_labels([sample for _, sample, _ in rows_by_id.values()], listing)


def _get_cell(row: Row, column: str) -> str:
    if not row[column]:
        raise InputError(f"the {column!r} cell is empty. Fill it in, or omit such rows: --where '{column}!='")
    return row[column]
