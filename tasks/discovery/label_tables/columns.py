"""Identifying the role of each column of a label table."""

import re
from typing import NamedTuple

from tasks.discovery.label_tables.labels import is_indicator_column
from tasks.discovery.layout import Layout
from tasks.discovery.sample import SPLIT_NAMES, Diagnostics
from tasks.discovery.sources import can_group_by
from tasks.discovery.walk import is_image_name
from tasks.io.tables import Table, normalize_header
from tasks.runtime.errors import InputError
from tasks.runtime.text import find_majority, format_list

_PATH_HEADERS = (
    "path",
    "file",
    "file name",
    "file path",
    "image",
    "image path",
    "image name",
    "image file",
    "img",
)
_ID_HEADERS = ("id", "image id", "sample", "sample id", "name", "specimen")
_LABEL_HEADERS = ("label", "labels", "class", "class name", "category", "target")
_LIKELY_LABEL_HEADERS = ("species", "diagnosis", "phenotype")
_GROUP_HEADERS = ("group", "group id")
# Columns that name a source of related samples.
_SOURCES = (
    *("patient", "subject", "participant", "donor", "animal", "mouse", "individual"),
    *("case", "lesion", "slide", "well", "plate", "scan", "video"),
)
_SOURCE_HEADERS = tuple(
    f"{source}{suffix}" for source in _SOURCES for suffix in ("", " id", " no", " number", " name")
)
_DIRECTORY_HEADERS = (
    *("directory", "dir", "subdirectory", "subdir", "folder", "subfolder", "folder name", "dir name"),
    *("image directory", "image dir", "image folder", "path", "path name"),
)
_FOLD_HEADERS = ("fold", "kfold", "cv fold")
_SPLIT_HEADERS = ("split", "set", "subset", "partition")
EXPECTED_HEADERS = (
    *_PATH_HEADERS,
    *_ID_HEADERS,
    *_LABEL_HEADERS,
    *_LIKELY_LABEL_HEADERS,
    *_GROUP_HEADERS,
    *_FOLD_HEADERS,
    *_SPLIT_HEADERS,
)


class Columns(NamedTuple):
    paths: list[str]  # Several if each channel is a separate file.
    directories: dict[str, str]  # path column → the column of its directory
    labels: list[str]  # Several if they are one-hot.
    group: str | None
    fold: str | None
    split: str | None
    is_group_inferred: bool


def choose_columns(table: Table, layout: Layout, diagnostics: Diagnostics, *, labelled: bool) -> Columns:
    """Return the column of each role, as set in `layout` or inferred from the headers and cells."""
    if not table.line_numbers:
        raise InputError(f"{table.path} has a header but no rows. Add one row per sample.")
    paths = _choose_path_columns(table, layout.path_column)
    fold = _get_single_column(table, table.find_columns(*_FOLD_HEADERS), "folds", "Rename all but one.")
    splits = [
        name
        for name in table.find_columns(*_SPLIT_HEADERS)
        if any(cell.lower() in SPLIT_NAMES for cell in table.columns[name])
    ]
    split = _get_single_column(table, splits, "splits", "Rename all but one.")

    directories = _find_directory_columns(table, paths)
    # Unlike PathName_X, a column such as "folder" may also be the label.
    paired_directories = set(directories.values()) - set(table.find_columns(*_DIRECTORY_HEADERS))
    remaining_columns = [
        name for name in table.columns if name not in (*paths, *paired_directories, fold, split)
    ]
    labels = _choose_label_columns(table, layout, remaining_columns, labelled=labelled)

    if layout.groups:
        # `find_columns` would match the pattern '^(id)' to the column "id".
        groups = [name for name in table.columns if name.casefold() == layout.groups.strip().casefold()]
    else:
        groups = [name for name in table.find_columns(*_GROUP_HEADERS) if name not in labels]
    group = _get_single_column(table, groups, "groups", "Name one with --groups.")
    is_group_inferred = labelled and layout.groups is None and not (group or fold)
    if is_group_inferred:
        group = _find_source_column(table, paths, labels)

    columns = Columns(paths, directories, labels, group, fold, split, is_group_inferred)
    roles = {
        "files": ", ".join(paths),
        "directories": ", ".join(dict.fromkeys(directories.values())),
        "labels": format_list(labels, 20),
        "groups": group,
        "folds": fold,
        "splits": split,
    }.items()
    diagnostics.notes.append(f"Columns: {'; '.join(f'{role} from {name}' for role, name in roles if name)}.")
    if labelled and not group and layout.groups is None:
        diagnostics.notes += [
            f"If samples with the same {name} are related, pass --groups '{name}'."
            for name in table.find_columns(*_SOURCE_HEADERS)
            if name not in labels
        ]
    return columns


def _choose_label_columns(
    table: Table, layout: Layout, remaining_columns: list[str], *, labelled: bool
) -> list[str]:
    if option := layout.label_column:
        is_one_column = option in table.columns or "," not in option
        names = [option] if is_one_column else option.split(",")
        if not labelled and any(len(table.find_columns(name)) != 1 for name in names):
            return []
        labels = [_resolve_column(table, name, "--label-column") for name in names]
        if not (is_one_column or all(is_indicator_column(table.columns[name]) for name in labels)):
            raise InputError(f"--label-column {option!r} names several columns, so each must hold 0 or 1.")
        return labels
    candidates = table.find_columns(*_LABEL_HEADERS) or table.find_columns(*_LIKELY_LABEL_HEADERS)
    if not labelled and candidates:
        candidates = table.find_columns(*_LABEL_HEADERS, *_LIKELY_LABEL_HEADERS)
        return candidates if len(candidates) == 1 else []
    if label := _get_single_column(table, candidates, "labels", "Name one with --label-column."):
        return [label]

    group_columns = table.find_columns(*_GROUP_HEADERS, *_SOURCE_HEADERS)
    if len(remaining_columns) == 1 and not group_columns and (labelled or not table.has_header):
        return remaining_columns
    others = [name for name in remaining_columns if name not in (*group_columns, layout.groups)]
    indicators = [name for name in others if is_indicator_column(table.columns[name])]
    # Next to a column of repeated values, the indicators may be attributes, such as male and female.
    has_alternative = any(
        1 < len(set(table.columns[name])) <= len(table.line_numbers) / 2
        for name in others
        if name not in indicators
    )
    if len(indicators) > 1 and table.has_header and not has_alternative:
        return indicators
    if not labelled:
        return []
    hint = f" For one-hot columns, pass --label-column '{','.join(indicators)}'." if indicators[1:] else ""
    raise InputError(f"{_create_missing_column_error(table, 'labels', '--label-column')}{hint}")


def _find_directory_columns(table: Table, paths: list[str]) -> dict[str, str]:
    """Return the directory column of each path column that has one: PathName_DNA for FileName_DNA."""
    directories = {}
    for path in paths:
        key = normalize_header(path)
        names = [
            re.sub("file(?:name)?", word, key) for word in ("pathname", "path", "folder", "directory", "dir")
        ]
        candidates = [
            name
            for name in (*table.find_columns(*names), *table.find_columns(*_DIRECTORY_HEADERS))
            if name not in paths and not any(map(is_image_name, table.columns[name]))
        ]
        if candidates:
            directories[path] = candidates[0]
    return directories


def _find_source_column(table: Table, paths: list[str], labels: list[str]) -> str | None:
    """Return the coarsest column that names the samples' sources, if any can serve as groups."""
    label_rows = list(zip(*(table.columns[name] for name in labels), strict=True))
    names = [
        name
        for name in table.find_columns(*_SOURCE_HEADERS)
        if name not in (*paths, *labels) and can_group_by(table.columns[name], label_rows)
    ]
    return min(names, key=lambda name: len(set(table.columns[name])), default=None)


def _choose_path_columns(table: Table, path_column: str | None) -> list[str]:
    if path_column:
        names = [path_column] if path_column in table.columns else path_column.split(",")
        return [_resolve_column(table, name, "--path-column") for name in names]
    file_columns = [
        name for name, cells in table.columns.items() if find_majority(list(map(is_image_name, cells)))
    ]
    # CellProfiler repeats each FileName_X column as URL_X.
    file_columns = [
        name
        for name in file_columns
        if "URL_" not in name or name.replace("URL_", "FileName_") not in file_columns
    ]
    path_headers = table.find_columns(*_PATH_HEADERS)
    if len(file_columns) > 1 and table.has_header and not set(file_columns) & set(path_headers):
        return file_columns
    # "image" may be the first channel next to "nucleus", but it is not a channel next to "mask".
    remedy = "Name one with --path-column, or one for each channel: --path-column a,b"
    column = _get_single_column(
        table, file_columns or path_headers or table.find_columns(*_ID_HEADERS), "files", remedy
    )
    if column is None:
        raise _create_missing_column_error(table, "files", "--path-column")
    return [column]


def _resolve_column(table: Table, name: str, option: str) -> str:
    matches = [name] if name in table.columns else table.find_columns(name)
    if len(matches) != 1:
        raise InputError(
            f"{option} {name!r} is not a column of {table.path}, which has {_format_headers(table)}. "
            "Pass one of these."
        )
    return matches[0]


def _get_single_column(table: Table, candidates: list[str], role: str, remedy: str) -> str | None:
    """Return the only candidate, or None if there is none. Raise InputError if there are several."""
    if len(candidates) > 1:
        raise InputError(f"{table.path} has several columns of {role}: {', '.join(candidates)}. {remedy}")
    return candidates[0] if candidates else None


def _create_missing_column_error(table: Table, role: str, option: str) -> InputError:
    if not table.has_header:
        names = (
            "path" if is_image_name(cells[0]) else f"column{number}"
            for number, cells in enumerate(table.columns.values(), 1)
        )
        return InputError(
            f"{table.path} has no header, so its column of {role} is unknown. Add a first row with the "
            f"file's separator, in which that column is named label: {','.join(names)}"
        )
    hint = " If the header is missing, add a first row such as: path,label" if role == "files" else ""
    return InputError(
        f"{table.path} has no recognized column of {role} among {_format_headers(table)}. "
        f"Name it with {option}.{hint}"
    )


def _format_headers(table: Table) -> str:
    return format_list((repr(name[:80]) for name in table.columns), 20)
