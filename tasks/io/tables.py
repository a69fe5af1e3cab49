"""Reading CSV, TSV, Excel, JSON and Parquet files as columns of text."""

import csv
import io
import json
import re
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from tasks.runtime.errors import InputError

WORKBOOK_SUFFIXES = frozenset({".xlsx", ".xlsm", ".xls", ".ods"})
TABLE_SUFFIXES = WORKBOOK_SUFFIXES | {".csv", ".tsv", ".parquet", ".jsonl", ".ndjson", ".json"}
_HEADER_SEARCH_ROW_COUNT = 50  # Rows that are searched for the header.

type _Row = tuple[int, list[str]]  # line number, cells


_COCO_SCRIPT = (
    "import csv,json,sys; d=json.load(open(sys.argv[1],'rb')); "
    "f={i['id']:i['file_name'] for i in d['images']}; c={i['id']:i['name'] for i in d['categories']}; "
    "csv.writer(open(sys.argv[2],'x',newline='',encoding='utf-8')).writerows("
    "[('file','label')]+[(f[a['image_id']],c[a['category_id']]) for a in d['annotations']])"
)


class AnnotationFormatError(InputError):
    """A file has the format of an annotation tool, and must be converted to a table."""


@dataclass(frozen=True)
class Table:
    """A table of stripped text cells. No type is inferred: `007` is not `7`, and `NA` is not missing."""

    path: Path
    columns: dict[str, list[str]]  # Keyed by the unnormalized header.
    line_numbers: list[int]  # The 1-based line number of each row.
    title_line_numbers: list[int]  # The skipped rows above the header.
    has_header: bool = True  # If False, the headers are "column 1", "column 2" and so on.
    row_noun: str = "line"  # What `line_numbers` count, for messages.

    def find_columns(self, *names: str) -> list[str]:
        """Return the headers that match one of `names`, ignoring case and word separators."""
        keys = set(map(normalize_header, names))
        return [header for header in self.columns if normalize_header(header) in keys]


def normalize_header(header: str) -> str:
    """Return a key that is equal for "File Name", "filename" and CellProfiler's "Metadata_FileName"."""
    key = "".join(filter(str.isalnum, header.casefold()))
    return re.sub("^(?:image)?metadata(?=.)", "", key)


def read_table(
    path: Path, expected: Collection[str] = (), is_file_name: Callable[[str], bool] = lambda _: False
) -> Table:
    """Read the table at `path`. The `expected` headers distinguish the header row from a title row.

    A row with a cell for which `is_file_name` is true is data, even if no header precedes it.
    """
    keys = set(map(normalize_header, expected))
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _read_parquet(path)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _read_json(path)
    if suffix == ".xml":
        raise AnnotationFormatError(
            f"{path} is XML, which is not read. In CVAT, export the task with its images in the format "
            "ImageNet, and pass that zip file. Otherwise, write a CSV file with the columns file and label."
        )
    rows = _read_workbook_rows(path, keys) if suffix in WORKBOOK_SUFFIXES else _read_text_rows(path)
    if not rows:
        raise InputError(f"{path} is empty. Add a header row, followed by the data rows.")

    rows = _split_at_spaces(rows, is_file_name)
    header_index = _find_header_index(rows[:_HEADER_SEARCH_ROW_COUNT], keys)
    has_header = not any(map(is_file_name, rows[header_index][1]))
    if not has_header:
        header_index = next(index for index, (_, cells) in enumerate(rows) if any(map(is_file_name, cells)))
        line, cells = rows[header_index]
        rows.insert(header_index, (line, [f"column {index + 1}" for index in range(len(cells))]))
    header = rows[header_index][1]
    _check_unique_headers(path, header)
    # Concatenated tables repeat their header.
    body = [(line, cells) for line, cells in rows[header_index + 1 :] if cells != header]
    for line, cells in body:
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line} has {len(cells)} cells, but the header on line {rows[header_index][0]} "
                f"has {len(header)}. Put quotes around each cell that contains the separator."
            )
        cells.extend([""] * (len(header) - len(cells)))
    columns = {name: [cells[index] for _, cells in body] for index, name in enumerate(header) if name}
    return Table(
        path, columns, [line for line, _ in body], [line for line, _ in rows[:header_index]], has_header
    )


def _split_at_spaces(rows: list[_Row], is_file_name: Callable[[str], bool]) -> list[_Row]:
    """Return `rows` split at whitespace if each is one cell, and most are a file name and other text."""
    if any(len(cells) > 1 for _, cells in rows):
        return rows
    split_rows = []
    data_row_count = 0
    for line, (text,) in rows:
        words = text.split()
        # The file name may contain spaces.
        file_name = next((word for word in re.finditer(r"\S+", text) if is_file_name(word[0])), None)
        if file_name and not is_file_name(text):
            words = [text[: file_name.end()], *text[file_name.end() :].split()]
            data_row_count += len(words) > 1
        split_rows.append((line, words))
    return split_rows if 2 * data_row_count >= len(rows) else rows


def _find_header_index(rows: list[_Row], keys: set[str]) -> int:
    """Return the index of the first row as wide as the data, unless another has more expected headers."""
    widths = [max(index for index, cell in enumerate(cells) if cell) for _, cells in rows]
    modal_width = Counter(reversed(widths)).most_common(1)[0][0]

    def score_row(index: int) -> tuple[bool, int, bool]:
        is_single_cell_title = widths[index] == 0 < modal_width
        return (
            not is_single_cell_title,
            _count_expected_headers(rows[index], keys),
            widths[index] >= modal_width,
        )

    return max(range(len(rows)), key=score_row)


def _count_expected_headers(row: _Row, keys: set[str]) -> int:
    return len(keys.intersection(map(normalize_header, row[1])))


def _check_unique_headers(path: Path, header: list[str]) -> None:
    for name, count in Counter(filter(None, header)).items():
        if count > 1:
            raise InputError(f"{path} has {count} columns named {name!r}. Rename or remove all but one.")


def _strip_rows(rows: Iterable[tuple[int, Iterable[str]]]) -> list[_Row]:
    """Return the non-empty rows, with their cells stripped."""
    stripped = ((line, [cell.strip() for cell in cells]) for line, cells in rows)
    return [row for row in stripped if any(row[1])]


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8" or as .xlsx.') from None


def _read_json(path: Path) -> Table:
    """Read JSON Lines, or an array of objects. Each object is a row, whose keys are the headers."""
    text = _read_text(path)
    is_document = path.suffix.lower() == ".json" and not re.match(r"\s*\{.*\}\s*\n\s*\{", text)
    records = {}
    for line, content in enumerate([text] if is_document else text.split("\n"), 1):
        try:
            if content.strip():
                records[line] = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {line} starts invalid JSON ({error}). Correct it.") from None
    if is_document and isinstance(records.get(1), list):
        records = dict(enumerate(records[1], 1))
    for line, record in records.items():
        if not isinstance(record, dict):
            raise InputError(f"{path}: entry {line} is not an object. Write one object for each sample.")
        if {"images", "annotations"} <= record.keys():
            table_path = path.with_name("labels.csv")
            raise AnnotationFormatError(
                f"{path} is in the COCO format. If each image has one category, write a sheet, and "
                f"pass {table_path}, with --images if the images are elsewhere:\n"
                f'python -c "{_COCO_SCRIPT}" {shlex.join([str(path), str(table_path)])}'
            )
        if {"data", "annotations"} <= record.keys():
            raise AnnotationFormatError(f"{path} holds Label Studio tasks. Export them as CSV or JSON-MIN.")
    columns = _transpose_records(list(records.values()))
    return Table(path, columns, list(records), [], row_noun="entry" if is_document else "line")


def _transpose_records(records: list[dict[str, object]]) -> dict[str, list[str]]:
    """Return the cells of each key. A key that holds only objects gives a column KEY.NAME for each name."""
    columns = {}
    for key in dict.fromkeys(key for record in records for key in record):
        values = [record.get(key) for record in records]
        if any(values) and all(isinstance(value, dict | None) for value in values):
            objects = [value if isinstance(value, dict) else {} for value in values]
            for name in dict.fromkeys(name for item in objects for name in item):
                columns[f"{key}.{name}"] = [format_cell(item.get(name)) for item in objects]
        else:
            columns[key] = list(map(format_cell, values))
    return columns


def _read_text_rows(path: Path) -> list[_Row]:
    text = _read_text(path)

    def split_rows(separator: str, *, strict: bool) -> Iterator[_Row]:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
        line = 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            if strict:
                raise InputError(f"{path}, line {line}: {error}. Check the quotes on that line.") from None

    def count_equal_width_rows(separator: str) -> int:
        widths = Counter(
            len(cells) for _, cells in islice(split_rows(separator, strict=False), _HEADER_SEARCH_ROW_COUNT)
        )
        return max((count for width, count in widths.items() if width > 1), default=0)

    # The csv module has no limit per reader, so the caller's process-wide limit is restored afterwards.
    previous_limit = csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    try:
        # The comma has the lowest priority in a tie, because it also occurs in names and decimals.
        return _strip_rows(split_rows(max("\t;|,", key=count_equal_width_rows), strict=True))
    finally:
        csv.field_size_limit(previous_limit)


def _read_workbook_rows(path: Path, keys: set[str]) -> list[_Row]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    rows_by_worksheet: dict[str, list[_Row]] = {}
    try:
        with CalamineWorkbook.from_path(path) as workbook:
            sheets = workbook.sheets_metadata
            for name in [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]:
                worksheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
                cells = worksheet.to_python(skip_empty_area=False)
                rows_by_worksheet[name] = _strip_rows(enumerate((map(format_cell, row) for row in cells), 1))
    except CalamineError as error:
        raise InputError(f"{path} cannot be read as a workbook ({error}). Save it again as .xlsx.") from None

    match_counts = {
        name: max(_count_expected_headers(row, keys) for row in rows[:_HEADER_SEARCH_ROW_COUNT])
        for name, rows in rows_by_worksheet.items()
        if rows
    }
    best_names = [name for name, count in match_counts.items() if count == max(match_counts.values())]
    if len(best_names) > 1:
        raise InputError(
            f"{path} has several worksheets that could be the data: {', '.join(best_names)}. "
            "Save the intended worksheet as a separate file."
        )
    return rows_by_worksheet[best_names[0]] if best_names else []


def _read_parquet(path: Path) -> Table:
    from tasks.io.parquet import open_parquet

    with open_parquet(path, remedy="Write it again.") as file:
        table = file.read()
    header = [name.strip() for name in table.column_names]
    _check_unique_headers(path, header)
    columns = {
        name: [format_cell(cell) for cell in column.to_pylist()]
        for name, column in zip(header, table.columns, strict=True)
    }
    return Table(path, columns, list(range(1, table.num_rows + 1)), [], row_noun="row")


def format_cell(cell: object) -> str:
    """Return a typed cell as it is displayed. Spreadsheets store 7 as 7.0, and a blank as None or NaN."""
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, bytes):
        text = cell.decode(errors="replace")
        return text.strip() if text.isprintable() and "\ufffd" not in text else f"({len(cell):,} bytes)"
    if isinstance(cell, list | dict):
        items = list(map(format_cell, cell.values() if isinstance(cell, dict) else cell))
        return f"[{', '.join(items)}]" if len(items) > 1 else "".join(items)
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()
