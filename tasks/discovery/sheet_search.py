"""Finding the sheets and Parquet shards of the data, and reading them as one data set."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from tasks.discovery.containers.parquet import check_shards, has_embedded_images, list_parquet_samples
from tasks.discovery.directories import format_labels_option
from tasks.discovery.layout import Layout
from tasks.discovery.sample import UNLABELLED_REASON, Listing, Sample, select_probes
from tasks.discovery.sheets.columns import LABEL_HEADERS, MissingLabelsError, is_categorical, read_sheet
from tasks.discovery.sheets.path_resolver import get_index_key
from tasks.discovery.sheets.rows import list_sheet_samples
from tasks.discovery.sources import find_named_column, get_source_rank
from tasks.discovery.splits import get_split_kind
from tasks.discovery.walk import NOT_IMAGE_REASON, is_image_name, list_image_files
from tasks.io.tables import TABLE_SUFFIXES, AnnotationFormatError, Table
from tasks.runtime.errors import InputError
from tasks.runtime.text import find_majority, format_list

_MAX_SHEET_COUNT = 200  # More are measurements of single images.
_MAX_SHEET_BYTES = 10**8  # A larger file next to class directories is probably unrelated, and slow to read.
_SHARD_NUMBER_PATTERN = re.compile(r"[-_./]?(?:\d{4,}[^/]*|\d+(?:-of-\d+[^/]*)?)$")
# Kaggle's sample_submission.csv has placeholder labels. Deeper text files belong to single images.
_SHEET_PATTERN = re.compile(rf"(?i)(?!.*submission).*({'|'.join(TABLE_SUFFIXES)})|[^/]*\.txt|annotations.xml")
_UNLISTED_REASON = "not in the used rows of a sheet"

type _Sheets = dict[Path, Table | None]  # None stands for a shard.


def list_outer_sheet_samples(path: Path, listing: Listing) -> list[Sample]:
    """Return the samples of the one sheet or shard that is given as the data."""
    if has_embedded_images(path, listing.layout):
        if match := re.search(r"-of-0*([2-9]|[1-9]\d+)\b", path.stem):
            listing.notes.append(f"{path} is one of {match[1]} shards. To read all, pass the directory.")
        return list_parquet_samples(path, listing)
    samples = list_sheet_samples(read_sheet(path, listing.layout), path.parent, listing)
    paths = {path for sample in samples for path in sample.files}
    for directory in sorted({path.parent for path in paths}):
        files = list_image_files(directory, Listing(listing.layout), recursive=False)
        listing.skip_samples((file for file in files if file.files[0] not in paths), _UNLISTED_REASON)
    return samples


def list_inner_sheet_samples(root: Path, files: list[Sample], listing: Listing) -> list[Sample] | None:
    """Return the samples of the sheets under `root`, or None if the directories give the labels.

    Sheets are read if an option names a column, or if there are no class directories. If a sheet says more
    than the class directories, raise InputError.
    """
    layout = listing.layout
    has_classes = len({file.levels[0] for file in files if file.levels}) > 1
    sheets = _find_sheets(root, files, listing, has_classes=has_classes)
    headers = [name for sheet in sheets.values() if sheet for name in sheet.columns]
    options = layout.labels, layout.groups, (layout.test_split or "").rpartition("=")[0]
    is_selected = any(find_named_column(headers, option) for option in options) or not files
    is_selected = is_selected or bool(layout.path_column or layout.label_column or layout.where)
    if not sheets or (layout.labels and headers and not is_selected):
        return None
    if has_classes and headers and not (is_selected or listing.training.has_inner_sheet):
        for sheet in filter(None, sheets.values()) if listing.labelled else ():
            if advice := _find_conflict(sheet, root, files, layout):
                raise InputError(
                    f"{root} has subdirectories, which may be classes, and the sheet {sheet.path}. {advice} "
                    f"To use only the directories, pass --exclude '*{sheet.path.suffix}'."
                )
        return None
    for path in sheets:
        for name in map(str, (path, *path.parents)):
            listing.skipped.pop(name, None)
    listing.description.has_inner_sheet = True
    samples = _join_sheets(root, sheets, files, listing)
    paths = {path for sample in samples for path in sample.files}
    listing.skip_samples((file for file in files if file.files[0] not in paths), _UNLISTED_REASON)
    if any(sample.split or sample.fold for sample in samples):
        return samples
    splits = {file.files[0]: file.split for file in files}
    return [replace(sample, split=splits.get(sample.files[0])) for sample in samples]


def _find_sheets(root: Path, files: list[Sample], listing: Listing, *, has_classes: bool) -> _Sheets:
    """Return the shards, or else the sheets that name `files` or their directories, but no predictions."""
    paths = [Path(name) for name, reason in listing.skipped.items() if reason == NOT_IMAGE_REASON]
    paths = [p for p in paths if _SHEET_PATTERN.fullmatch(p.relative_to(root).as_posix()) and p.is_file()]
    keys = {get_index_key(name) for file in files for name in file.id.split("/")} if paths else set()

    def is_file_name(cell: str) -> bool:
        return is_image_name(cell) or get_index_key(re.split(r"[\\/=]", cell.rstrip("/"))[-1]) in keys

    sheets: _Sheets = {}
    errors = {}
    for index, path in enumerate(sorted(paths, key=lambda path: len(path.parts))):
        try:
            if has_embedded_images(path, listing.layout):
                sheets[path] = None
            elif index < _MAX_SHEET_COUNT and not (has_classes and path.stat().st_size > _MAX_SHEET_BYTES):
                columns = (sheet := read_sheet(path, listing.layout)).columns
                probes = map(select_probes, columns.values())
                has_files = any(find_majority(list(map(is_file_name, cells))) for cells in probes)
                if has_files and not {"sample", "prediction", "confidence"} <= columns.keys():
                    sheets[path] = sheet
        except InputError as error:  # Most text and JSON files are prose or settings.
            if isinstance(error, AnnotationFormatError) or path.suffix not in (".txt", ".json"):
                errors[path] = error
    for path, cause in errors.items() if listing.labelled and not listing.layout.labels else ():
        is_needed = isinstance(cause, AnnotationFormatError) or not has_classes
        if is_needed and (not sheets or path.suffix == ".parquet"):
            raise InputError(f"To ignore {path.name}, pass --exclude '{path.name}'. {cause}")
        listing.notes.append(f"A possible sheet is not read: {str(cause).partition('. ')[0]}.")
    return {path: None for path, sheet in sheets.items() if not sheet} or sheets


def _list_inner_samples(sheet: Table, root: Path, files: list[Sample], listing: Listing) -> list[Sample]:
    """Return the samples of `sheet`, which names the images of its directory if there are any."""
    prefix = f"{sheet.path.parent.relative_to(root).as_posix()}/"
    prefix = prefix if any(file.id.startswith(prefix) for file in files) else ""
    return [replace(s, id=prefix + s.id) for s in list_sheet_samples(sheet, root / prefix, listing)]


def _find_conflict(sheet: Table, root: Path, files: list[Sample], layout: Layout) -> str:
    """Return how to use `sheet` if it has other labels than the directories, or groups, folds or splits."""
    classes = {name: file.levels[0] for file in files if file.levels for name in (file.id, file.parent_id)}
    probe = Listing(layout, labelled=False)
    try:
        samples = [s for s in _list_inner_samples(sheet, root, files, probe) if s.id in classes]
    except InputError as error:
        return f"To read the sheet, name its columns. {error}" if sheet.find_columns(*LABEL_HEADERS) else ""

    def differs(values: list[str | None]) -> bool:
        pairs = {(classes[sample.id], value) for sample, value in zip(samples, values, strict=True) if value}
        return not len(pairs) == len(dict(pairs)) == len({value for _, value in pairs})

    columns = {name: [sample.cells[name] for sample in samples] for name in sheet.columns}
    names = [name for name, cells in columns.items() if is_categorical(cells) and differs([*cells])]
    sources = [name for name in names if get_source_rank(name) is not None]
    label_column = probe.description.label_column or next((n for n in names if n not in sources), None)
    if sources and not label_column:
        option = format_labels_option(samples[0], classes[samples[0].id])
        return f"To take the groups from the sheet, pass --groups '{sources[0]}' {option}."
    has_structure = sources or probe.description.split_column or "folds" in probe.description.sources
    if label_column and (has_structure or label_column in names or differs([s.label for s in samples])):
        return f"To read the sheet, pass --label-column '{label_column}', or another column."
    return ""


def _join_sheets(root: Path, sheets: _Sheets, files: list[Sample], listing: Listing) -> list[Sample]:
    """Return the samples of all `sheets`. The path of each may name its split."""
    stems = {path: path.relative_to(root).with_suffix("").as_posix() for path in sheets}
    splits = {path: _SHARD_NUMBER_PATTERN.sub("", stem) or "data" for path, stem in stems.items()}
    if (has_shards := not any(sheets.values())) and listing.labelled:
        check_shards(root, stems.values(), set(splits.values()), listing.layout)
    has_splits = has_shards or any(map(get_split_kind, splits.values()))
    samples: list[Sample] = []
    for path, sheet in sheets.items():
        try:
            if sheet:
                listed = _list_inner_samples(sheet, root, files, listing)
            else:
                listed = list_parquet_samples(path, listing)
        except MissingLabelsError as error:
            if get_split_kind(splits[path]) != "test" or len(sheets) == 1:
                raise InputError(f"{error} If it is unrelated, omit it with --exclude.") from None
            listing.skipped[str(path)] = UNLABELLED_REASON
            continue
        prefix = f"{stems[path]}/" if has_shards and len(sheets) > 1 else ""
        split = splits[path] if has_splits else None
        samples += [replace(sample, id=prefix + sample.id, split=sample.split or split) for sample in listed]
    if samples:
        listing.description.sources["files"] += f" of {format_list(p.relative_to(root) for p in sheets)}"
    if repeated_ids := [name for name, count in Counter(s.id for s in samples).items() if count > 1]:
        raise InputError(
            f"{root} has several sheets that list {repeated_ids[0]}: {format_list(stems.values())}. "
            f"Omit all but one, as in --exclude '{max(sheets).name}'."
        )
    return samples
