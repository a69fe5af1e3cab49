"""Finding the label tables and Parquet shards inside a directory, and reading them as one data set."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from tasks.discovery.containers.parquet import has_embedded_images, list_parquet_samples
from tasks.discovery.exclusion import compile_exclusion
from tasks.discovery.label_tables.columns import LABEL_HEADERS, MissingLabelsError
from tasks.discovery.label_tables.path_resolver import get_index_key
from tasks.discovery.label_tables.rows import list_table_samples, read_label_table
from tasks.discovery.multi_file import get_parent_id
from tasks.discovery.sample import UNLABELLED_REASON, Listing, Sample
from tasks.discovery.sources import get_source_rank
from tasks.discovery.splits import get_split_kind, locate_directories
from tasks.discovery.walk import NOT_IMAGE_REASON, is_image_name
from tasks.io.tables import TABLE_SUFFIXES, AnnotationFormatError, Table
from tasks.runtime.errors import InputError
from tasks.runtime.text import find_majority, format_list

_MAX_TABLE_COUNT = 200  # More are measurements of single images.
_MAX_TABLE_BYTES = 10**8
_PROBE_COUNT = 50
_SHARD_NUMBER_PATTERN = re.compile(r"[-_./]?(?:\d{4,}[^/]*|\d+(?:-of-\d+[^/]*)?)$")


def list_inner_table_samples(root: Path, files: list[Sample], listing: Listing) -> list[Sample] | None:
    """Return the samples of the tables under `root`, or None if the directories give the labels.

    Tables are read if an option names a column, or if there are no class directories. If a table and the
    class directories disagree, raise InputError.
    """
    layout = listing.layout
    skipped = listing.diagnostics.skipped
    paths = [Path(name) for name, reason in skipped.items() if reason == NOT_IMAGE_REASON]
    suffixes = (*TABLE_SUFFIXES, ".xml")
    paths = [
        p for p in paths if (p.suffix.lower() in suffixes or p == root / f"{p.stem}.txt") and p.is_file()
    ]
    if not paths:
        return None
    locations = locate_directories(set(map(get_parent_id, files)), layout.test_split)
    classes = {file.files[0]: parts[0] for file in files if (parts := locations[get_parent_id(file)].parts)}
    has_classes = len(set(classes.values())) > 1
    if has_classes:  # Such a file is then more likely to be unrelated, and reading it is slow.
        paths = [
            path for path in paths if path.suffix == ".parquet" or path.stat().st_size < _MAX_TABLE_BYTES
        ]
    shards, tables, errors = _read_tables(paths, files, listing)
    if errors and listing.labelled and not (has_classes or layout.labels):
        fatal = [
            error for path, error in errors.items() if path.suffix == ".parquet" or not (shards or tables)
        ]
        if fatal:
            raise max(fatal, key=lambda error: isinstance(error, AnnotationFormatError))
    if listing.labelled and (unread := [path for path in errors if path.suffix not in (".json", ".xml")]):
        listing.diagnostics.notes.append(f"A possible label table is not read: {errors[unread[0]]}")
    is_selected = layout.path_column or layout.label_column or layout.where or not files
    is_selected = is_selected or any(layout.labels in table.columns for table in tables.values())
    if not (shards or tables) or (layout.labels and not is_selected):
        return None
    if has_classes and not is_selected and not listing.training.has_inner_table:
        for path in (shards or tables) if listing.labelled else ():
            name = path.relative_to(root).as_posix()
            if column := "label" if shards else _find_conflict(tables[path], root, classes, listing):
                raise InputError(
                    f"{root} has subdirectories, which may be classes, and the table {name}. To read the "
                    f"table, pass --label-column '{column}', or another of its columns. To use the "
                    f"directories, pass --exclude '*{path.suffix}'."
                )
        return None

    if shards:
        listing.diagnostics.problems.clear()  # The walk reported the shards as files that are not images.
    for path in shards or tables:
        del skipped[str(path)]
    listing.description.has_inner_table = True
    samples = _join_tables(root, dict.fromkeys(shards) or tables, files, listing)
    listed_paths = {path for sample in samples for path in sample.files}
    skipped |= {
        str(file.files[0]): "not in the label table" for file in files if file.files[0] not in listed_paths
    }
    return samples


def _read_tables(
    paths: list[Path], files: list[Sample], listing: Listing
) -> tuple[list[Path], dict[Path, Table], dict[Path, InputError]]:
    """Return the shards, or else the tables that name `files` or their directories, and any errors."""
    keys = {get_index_key(name) for file in files for name in file.id.split("/")}

    def is_file_name(cell: str) -> bool:
        name = re.split(r"[\\/=]", cell.rstrip("/"))[-1]
        return is_image_name(name) or get_index_key(name) in keys

    shards = []
    tables = {}
    errors = {}
    for index, path in enumerate(sorted(paths, key=lambda path: len(path.parts))):
        try:
            if path.suffix.lower() == ".parquet" and has_embedded_images(path, listing.layout):
                shards.append(path)
            elif index < _MAX_TABLE_COUNT:
                columns = (table := read_label_table(path, listing)).columns
                has_files = any(
                    find_majority([*map(is_file_name, cells[:_PROBE_COUNT])]) for cells in columns.values()
                )
                if has_files and not {"sample", "prediction", "confidence"} <= columns.keys():
                    tables[path] = table
        except InputError as error:
            if path.suffix != ".txt":  # Most are prose.
                errors[path] = error
    return shards, {} if shards else tables, errors


def _find_base(table_path: Path, root: Path, images: Iterable[Path]) -> Path:
    """Return the directory of the table if it contains images, and otherwise `root`."""
    return table_path.parent if any(image.is_relative_to(table_path.parent) for image in images) else root


def _find_conflict(table: Table, root: Path, classes: dict[Path, str], listing: Listing) -> str | None:
    """Return the label column of `table`, or a possible one, if it says more than the class directories."""
    probe = Listing(listing.layout, labelled=False)
    try:
        samples = [
            s
            for s in list_table_samples(table, _find_base(table.path, root, classes), probe)
            if s.files[0] in classes
        ]
    except InputError:
        return next(iter(table.find_columns(*LABEL_HEADERS)), None)

    def differs(values: list[str | None]) -> bool:
        pairs = {(classes[s.files[0]], value) for s, value in zip(samples, values, strict=True) if value}
        return not len(pairs) == len(dict(pairs)) == len({value for _, value in pairs})

    columns = {name: [(sample.cells or {})[name] for sample in samples] for name in table.columns}
    repeated = [name for name, cells in columns.items() if 1 < len(set(cells)) <= len(samples) / 2]
    if label_column := probe.description.label_column:
        has_structure = any(get_source_rank(name) is not None for name in repeated)
        has_structure = has_structure or any(sample.split or sample.fold for sample in samples)
        return label_column if has_structure or differs([sample.label for sample in samples]) else None
    listing.diagnostics.notes.append(f"{table.path} is not read. To use its columns, pass it as the data.")
    return next(
        (name for name in repeated if get_source_rank(name) is None and differs([*columns[name]])), None
    )


def _join_tables(
    root: Path, tables: dict[Path, Table | None] | dict[Path, Table], files: list[Sample], listing: Listing
) -> list[Sample]:
    """Return the samples of all `tables`, of which None is a shard. A table's path may name its split."""
    stems = {path: path.relative_to(root).with_suffix("").as_posix() for path in tables}
    splits = {path: _SHARD_NUMBER_PATTERN.sub("", stem) or "data" for path, stem in stems.items()}
    has_shards = not any(tables.values())
    if has_shards and listing.labelled:
        _check_shards(root, stems, set(splits.values()), listing)
    has_splits = has_shards or any(map(get_split_kind, splits.values()))
    samples = []
    for path, table in tables.items():
        prefix = f"{stems[path]}/" if len(tables) > 1 else ""
        try:
            if table:
                base = _find_base(path, root, (file.files[0] for file in files))
                prefix = "" if base == root else f"{base.relative_to(root).as_posix()}/"
                table_samples = list_table_samples(table, base, listing)
            else:
                table_samples = list_parquet_samples(path, listing)
        except MissingLabelsError as error:
            if get_split_kind(splits[path]) != "test":
                raise InputError(f"{error} To omit the table, pass --exclude '{path.name}'.") from None
            listing.diagnostics.skipped[str(path)] = UNLABELLED_REASON
            continue
        split = splits[path] if has_splits else None
        samples += [
            replace(sample, id=prefix + sample.id, split=sample.split or split) for sample in table_samples
        ]
    listing.description.sources["files"] += f" of {format_list(path.name for path in tables)}"
    if has_splits and len(set(splits.values())) > 1:
        listing.description.sources.setdefault("splits", "the file names")
    if repeated_ids := [name for name, count in Counter(s.id for s in samples).items() if count > 1]:
        raise InputError(
            f"{root} has several tables that list {repeated_ids[0]}: {format_list(stems.values())}. "
            f"Omit all but one, as in --exclude '{max(tables).name}'."
        )
    return samples


def _check_shards(root: Path, stems: dict[Path, str], splits: set[str], listing: Listing) -> None:
    """Raise InputError if shards are missing, or if they belong to several configurations."""
    is_excluded = compile_exclusion(listing.layout.exclude) or (lambda _: False)
    matches = [match for stem in stems.values() if (match := re.match(r"(.*?)(\d+)-of-(\d{1,5})", stem))]
    for prefix, width, total in {(match[1], len(match[2]), match[3]) for match in matches}:
        numbers = {int(match[2]) for match in matches if match.group(1, 3) == (prefix, total)}
        first = int(int(total) in numbers)  # Some writers count from 1.
        names = (
            f"{prefix}{n:0{width}}-of-{total}" for n in range(first, first + int(total)) if n not in numbers
        )
        if missing := [name for name in names if not is_excluded(f"{name}.parquet")]:
            options = " ".join(f"--exclude '{name}*'" for name in missing[:8])
            raise InputError(
                f"{root} lacks {len(missing):,} of {int(total):,} shards: {format_list(missing)}. "
                f"Download them or, to use the others alone, name each missing one: {options}"
            )
    kinds = Counter(filter(None, map(get_split_kind, splits)))
    rivals = sorted(name for name in splits if kinds[get_split_kind(name) or ""] > 1)
    if rivals and not listing.layout.test_split:
        raise InputError(
            f"{root} has several configurations: {format_list(rivals)}. Pass the directory of one, "
            "omit the others with --exclude, or merge them by naming the test split: --test-split 'none'"
        )
