"""Reading a sheet, and identifying the role of each of its columns."""

import re
from collections.abc import Sequence
from pathlib import Path

from tasks.discovery.layout import Layout
from tasks.discovery.sample import Listing
from tasks.discovery.sheets.labels import is_indicator_column
from tasks.discovery.sources import find_named_column, get_source_rank
from tasks.discovery.splits import get_split_kind
from tasks.discovery.walk import is_image_name
from tasks.io.tables import Table, normalize_header, read_table
from tasks.runtime.errors import InputError
from tasks.runtime.text import find_majority, format_list

PATH_HEADERS = ("path", "file", "filename", "filepath", "image", "imagepath", "imagename", "imagefile", "img")
_ID_HEADERS = ("id", "imageid", "sample", "sampleid", "name", "specimen")
LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "target")
_LIKELY_LABEL_HEADERS = ("species", "diagnosis", "phenotype", "choice")
_DIRECTORY_PATTERN = re.compile(r"(?:sub|image)?(?:dir|directory|folder)(?:name)?|path(?:name)?")
_FOLD_HEADERS = ("fold", "kfold", "cvfold")
_SPLIT_HEADERS = ("split", "set", "subset", "partition")


class MissingLabelsError(InputError):
    """A sheet has no column of labels."""


def read_sheet(path: Path, layout: Layout) -> Table:
    """Return the sheet at `path`, whose header is the row with the most known or requested names."""
    options = ",".join(filter(None, (layout.label_column, layout.path_column, layout.labels)))
    headers = PATH_HEADERS + _ID_HEADERS + LABEL_HEADERS + _LIKELY_LABEL_HEADERS + _FOLD_HEADERS
    names = filter(None, options.split(","))
    return read_table(path, [*headers, *_SPLIT_HEADERS, "group", "groupid", *names], is_image_name)


def is_categorical(cells: Sequence[str]) -> bool:
    """Return whether `cells` have several values, which occur twice on average."""
    return 1 < len(set(cells)) <= len(cells) / 2


def find_columns(sheet: Table, text: str | None) -> list[str]:
    """Return the columns that `text` lists, or [] unless `sheet` has exactly one for each name."""
    names = [text] if text in sheet.columns else (text or "").split(",")
    matches = [[name] if name in sheet.columns else sheet.find_columns(name) for name in names]
    return [match[0] for match in matches] if text and all(len(match) == 1 for match in matches) else []


def require_columns(sheet: Table, option: str, text: str, error: type[InputError] = InputError) -> list[str]:
    if not (columns := find_columns(sheet, text)):
        raise error(f"{option} {text!r} is not a column of {sheet.path}, which has {_format_headers(sheet)}.")
    return columns


def choose_columns(sheet: Table, listing: Listing, paths: list[str]) -> tuple[list[str], str, str]:
    """Return the columns of labels (several if one-hot), and those of the folds and the splits or "".

    An option comes first, and its column has no other inferred role.
    """
    layout = listing.layout
    description = listing.description
    labels = find_columns(sheet, layout.label_column or listing.training.label_column)
    if layout.labels:
        labels = find_columns(sheet, find_named_column(sheet.columns, layout.labels))
    elif layout.label_column and listing.labelled:
        labels = require_columns(sheet, "--label-column", layout.label_column, MissingLabelsError)
    if labels[1:] and not all(is_indicator_column(sheet.columns[name]) for name in labels):
        raise InputError(f"Several label columns must hold only 0 and 1, unlike {format_list(labels)}.")
    splits = find_columns(sheet, (layout.test_split or "").rpartition("=")[0])
    splits = splits or [name for name in sheet.columns if name not in labels and _has_splits(sheet, name)]
    split = _get_single_column(sheet, splits, "splits", "Name one with --test-split COLUMN=VALUE.")
    folds = [name for name in sheet.find_columns(*_FOLD_HEADERS) if name not in (*labels, split)]
    fold = _get_single_column(sheet, folds, "folds", "Rename all but one.")
    if not (labels or layout.labels or layout.label_column):
        # Unlike PathName_X, a column such as "folder" may also be the label.
        used = {*paths, fold, split, *(name for name in sheet.columns if "pathname" in name.lower())}
        labels = _infer_label_columns(sheet, [name for name in sheet.columns if name not in used], listing)
    is_named = layout.path_column or find_columns(sheet, listing.training.path_column)
    description.path_column = ",".join(paths) if is_named or paths[1:] else None
    description.label_column = ",".join(labels) or description.label_column
    description.split_column = split or None
    for role, names in ("files", paths), ("labels", labels), ("folds", [fold]):
        if any(names):
            description.sources[role] = f"the column{'s' if names[1:] else ''} {format_list(names, 20)}"
    return labels, fold, split


def _has_splits(sheet: Table, column: str) -> bool:
    """Return whether a column names several kinds of splits, or one under a header such as "split"."""
    values = set(sheet.columns[column])
    if named_columns := sheet.find_columns(*_SPLIT_HEADERS):
        return column in named_columns and any(map(get_split_kind, values))
    kinds = {get_split_kind(value) if value.isalpha() else None for value in values}
    return "train" in kinds and None not in kinds and len(kinds) > 1


def _infer_label_columns(sheet: Table, unused_columns: list[str], listing: Listing) -> list[str]:
    candidates = sheet.find_columns(*LABEL_HEADERS, *_LIKELY_LABEL_HEADERS)
    if candidates and not listing.labelled:
        return candidates if len(candidates) == 1 else []
    candidates = sheet.find_columns(*LABEL_HEADERS) or candidates
    if label := _get_single_column(sheet, candidates, "labels", "Name one with --label-column."):
        return [label]
    others = [name for name in unused_columns if get_source_rank(name) is None]
    others = [name for name in others if name != listing.layout.groups]
    if len(unused_columns) == len(others) == 1 and (listing.labelled or not sheet.has_header):
        return others
    indicators = [name for name in others if is_indicator_column(sheet.columns[name])]
    # Next to a column of repeated values, the indicators may be attributes, such as male and female.
    has_alternative = any(is_categorical(sheet.columns[name]) for name in others if name not in indicators)
    if len(indicators) > 1 and sheet.has_header and not has_alternative:
        return indicators
    if not listing.labelled:
        return []
    hint = f" For one-hot columns, pass --label-column '{','.join(indicators)}'." if indicators[1:] else ""
    raise MissingLabelsError(
        f"{sheet.path} has no recognized column of labels among {_format_headers(sheet)}. Name it with "
        f"--label-column, or capture the class in each path with --labels.{hint}"
    )


def find_directory_column(sheet: Table, path_column: str) -> str:
    """Return PathName_DNA for FileName_DNA, or else a column such as "folder", or else ""."""
    words = "pathname", "path", "folder", "directory", "dir"
    key = normalize_header(path_column)
    names = sheet.find_columns(*(re.sub("file(?:name)?", word, key) for word in words))
    names += [name for name in sheet.columns if _DIRECTORY_PATTERN.fullmatch(normalize_header(name))]
    return next((n for n in names if n != path_column and not any(map(is_image_name, sheet.columns[n]))), "")


def choose_path_columns(sheet: Table, listing: Listing) -> list[str]:
    """Return the columns of --path-column, of the run, or of image names, or else one with a known header."""
    if not sheet.line_numbers:
        raise InputError(f"{sheet.path} has a header but no rows. Add one row per sample.")
    if listing.layout.path_column:
        return require_columns(sheet, "--path-column", listing.layout.path_column)
    names = [name for name, cells in sheet.columns.items() if find_majority([*map(is_image_name, cells)])]
    # CellProfiler repeats each FileName_X column as URL_X.
    names = [name for name in names if "URL_" not in name or name.replace("URL_", "FileName_") not in names]
    if columns := find_columns(sheet, listing.training.path_column) or names:
        return columns
    candidates = sheet.find_columns(*PATH_HEADERS) or sheet.find_columns(*_ID_HEADERS)
    if column := _get_single_column(sheet, candidates, "files", "Name one with --path-column."):
        return [column]
    raise InputError(
        f"{sheet.path} has no recognized column of files among {_format_headers(sheet)}. Name it with "
        "--path-column. If the header is missing, add a first row such as: path,label"
    )


def _get_single_column(sheet: Table, candidates: list[str], role: str, remedy: str) -> str:
    """Return the only candidate, or "" if there is none. Raise InputError if there are several."""
    if len(candidates) > 1:
        raise InputError(f"{sheet.path} has several columns of {role}: {', '.join(candidates)}. {remedy}")
    return candidates[0] if candidates else ""


def _format_headers(sheet: Table) -> str:
    return format_list((repr(name[:80]) for name in sheet.columns), 20)
