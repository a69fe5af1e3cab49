"""Identifying the role of each column of a label table."""

import re
from typing import NamedTuple

from tasks.discovery.label_tables.labels import is_indicator_column
from tasks.discovery.sample import Listing
from tasks.discovery.sources import get_source_rank
from tasks.discovery.splits import get_split_kind
from tasks.discovery.walk import is_image_name
from tasks.io.tables import Table, normalize_header
from tasks.runtime.errors import InputError
from tasks.runtime.text import find_majority, format_list

_PATH_HEADERS = (
    *("path", "file", "file name", "file path", "image", "image path", "image name", "image file", "img"),
)
_ID_HEADERS = ("id", "image id", "sample", "sample id", "name", "specimen")
LABEL_HEADERS = ("label", "labels", "class", "class name", "category", "target")
_LIKELY_LABEL_HEADERS = ("species", "diagnosis", "phenotype", "choice")
_DIRECTORY_HEADERS = (
    *("directory", "dir", "subdirectory", "subdir", "folder", "subfolder", "folder name", "dir name"),
    *("image directory", "image dir", "image folder", "path", "path name"),
)
_FOLD_HEADERS = ("fold", "kfold", "cv fold")
_SPLIT_HEADERS = ("split", "set", "subset", "partition")
EXPECTED_HEADERS = (
    *(*_PATH_HEADERS, *_ID_HEADERS, *LABEL_HEADERS, *_LIKELY_LABEL_HEADERS),
    *(*_FOLD_HEADERS, *_SPLIT_HEADERS, "group", "group id"),
)


class MissingLabelsError(InputError):
    """A table has no column of labels."""


class Columns(NamedTuple):
    paths: list[str]  # Several if each channel is a separate file.
    directories: dict[str, str]  # path column → the column of its directory
    labels: list[str]  # Several if they are one-hot, and none if --labels is a pattern.
    fold: str | None
    split: str | None


def choose_columns(table: Table, listing: Listing, paths: list[str] | None = None) -> Columns:
    """Return the column of each role. An option comes first, and its column has no other inferred role."""
    if not table.line_numbers:
        raise InputError(f"{table.path} has a header but no rows. Add one row per sample.")
    layout = listing.layout
    label_option = layout.label_column or _inherit_option(table, listing.training.label_column)
    if layout.labels and layout.label_column:
        raise InputError("--labels and --label-column both name the labels. Pass one of them.")
    if layout.labels:
        label_option = next(
            (name for name in table.columns if name.casefold() == layout.labels.casefold()), None
        )
    labels = _resolve_label_columns(table, label_option, labelled=listing.labelled) if label_option else []
    path_option = layout.path_column or _inherit_option(table, listing.training.path_column)
    paths = paths or _choose_path_columns(table, path_option)
    folds = [name for name in table.find_columns(*_FOLD_HEADERS) if name not in labels]
    fold = _get_single_column(table, folds, "folds", "Rename all but one.")
    splits = [
        name
        for name in table.find_columns(*_SPLIT_HEADERS)
        if name not in labels and any(map(get_split_kind, set(table.columns[name])))
    ]
    splits = [] if "=" in (layout.test_split or "") else splits
    split = _get_single_column(table, splits, "splits", "Name one with --test-split COLUMN=VALUE.")

    directories = _find_directory_columns(table, paths)
    if not (label_option or layout.labels):
        # Unlike PathName_X, a column such as "folder" may also be the label.
        used = {*paths, fold, split} | set(directories.values()) - set(
            table.find_columns(*_DIRECTORY_HEADERS)
        )
        labels = _infer_label_columns(table, [name for name in table.columns if name not in used], listing)

    description = listing.description
    description.path_column = ",".join(paths) if path_option or paths[1:] else None
    description.label_column = ",".join(labels) or description.label_column
    for role, names in ("files", paths), ("labels", labels), ("folds", [fold]), ("splits", [split]):
        if any(names):
            description.sources[role] = f"the column{'s' if names[1:] else ''} {format_list(names, 20)}"
    if layout.labels and not labels:
        description.sources["labels"] = f"the pattern '{layout.labels}'"
    return Columns(paths, directories, labels, fold, split)


def _inherit_option(table: Table, option: str | None) -> str | None:
    """Return `option` if `table` has all the columns that it names."""
    return (
        option if option in table.columns or all(map(table.find_columns, (option or "").split(","))) else None
    )


def _resolve_label_columns(table: Table, option: str, *, labelled: bool) -> list[str]:
    names = [option] if option in table.columns else option.split(",")
    if not _inherit_option(table, option):
        if not labelled:
            return []
        raise MissingLabelsError(_format_unknown_column(table, option, "--label-column"))
    labels = [resolve_column(table, name, "--label-column") for name in names]
    if labels[1:] and not all(is_indicator_column(table.columns[name]) for name in labels):
        raise InputError(f"--label-column {option!r} names several columns, so each must hold 0 or 1.")
    return labels


def _infer_label_columns(table: Table, remaining_columns: list[str], listing: Listing) -> list[str]:
    labelled = listing.labelled
    candidates = table.find_columns(*LABEL_HEADERS) or table.find_columns(*_LIKELY_LABEL_HEADERS)
    if not labelled and candidates:
        candidates = table.find_columns(*LABEL_HEADERS, *_LIKELY_LABEL_HEADERS)
        return candidates if len(candidates) == 1 else []
    if label := _get_single_column(table, candidates, "labels", "Name one with --label-column."):
        return [label]

    group_columns = [name for name in remaining_columns if get_source_rank(name) is not None]
    if len(remaining_columns) == 1 and not group_columns and (labelled or not table.has_header):
        return remaining_columns
    others = [name for name in remaining_columns if name not in (*group_columns, listing.layout.groups)]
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
    raise MissingLabelsError(f"{_create_missing_column_error(table, 'labels', '--label-column')}{hint}")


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


def _choose_path_columns(table: Table, path_column: str | None) -> list[str]:
    if path_column:
        names = [path_column] if path_column in table.columns else path_column.split(",")
        return [resolve_column(table, name, "--path-column") for name in names]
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


def resolve_column(table: Table, name: str, option: str) -> str:
    """Return the column that `name`, from `option`, refers to."""
    matches = [name] if name in table.columns else table.find_columns(name)
    if len(matches) != 1:
        raise InputError(_format_unknown_column(table, name, option))
    return matches[0]


def _format_unknown_column(table: Table, name: str, option: str) -> str:
    return f"{option} {name!r} is not a column of {table.path}, which has {_format_headers(table)}."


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
