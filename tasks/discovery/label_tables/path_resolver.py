"""Resolving a cell of a label table to one file or one directory of frames."""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from urllib.parse import parse_qs, unquote

from tasks.discovery.derived_images import skip_derived_images
from tasks.discovery.exclusion import compile_exclusion
from tasks.discovery.layout import Layout
from tasks.discovery.multi_file import group_by_directory, join_by_name, join_directories
from tasks.discovery.sample import Diagnostics, Sample
from tasks.discovery.walk import get_conversion_advice, is_image_file, is_image_name, list_image_files
from tasks.runtime.errors import InputError
from tasks.runtime.text import format_list, normalize_unicode

_ZERO_PADDING_PATTERN = re.compile(r"(?<!\d)0+(?=\d)")
_SUFFIX_PATTERN = re.compile(r"(\.ome|\.nii)?\.\w+$", re.IGNORECASE)
_URL_PATTERN = re.compile(r"\w{2,}://|/data/(?:local-files|upload)/")  # The paths are Label Studio's.
_UPLOAD_PREFIX_PATTERN = re.compile(r"^[\da-f]{8}-")

type _Entry = tuple[list[str], Sample]  # The components of a path, and its sample.


class PathResolver:
    """A resolver for cells that may be Windows paths, or omit directories, the suffix or zero padding."""

    def __init__(self, root: Path, layout: Layout) -> None:
        self._is_excluded = compile_exclusion(layout.exclude) or (lambda _: False)
        self._root = root
        self._stack = layout.stack
        self._layout = layout
        self._cell_by_path: dict[str, str] = {}  # path → the first cell that resolved to it

    def resolve_cell(self, cell: str, directory: str, row: Collection[str]) -> Sample | None:
        """Return the sample that `cell` refers to in `directory`, or None if --exclude omits it.

        Raise InputError unless exactly one sample matches, or lies in directories that `row` has as cells.
        """
        if _URL_PATTERN.match(cell) and not self._resolve_exact(cell):
            path, _, query = cell.partition("?")
            cell = parse_qs(query).get("d", [unquote(path)])[0]
            if path.startswith("/data/upload/"):  # The uploaded copy has a prefix, which the original lacks.
                cell = cell.rpartition("/")[2]
                cell = cell if get_index_key(cell) in self._index else _UPLOAD_PREFIX_PATTERN.sub("", cell)
        name = os.path.normpath(cell.replace("\\", "/"))
        directory = directory.replace("\\", "/").rstrip("/")
        text = os.path.normpath(f"{directory}/{name}") if directory else name
        if directory and "/" in name and not self._resolve_exact(text):  # The cell includes its directory.
            text = name
        if self._is_excluded(text):
            return None
        if advice := get_conversion_advice(text):
            raise InputError(f"{cell} has an unsupported format. {advice}")
        if not (entry := self._resolve_exact(text)):
            # The files may have been moved out of the directory that the table names.
            is_known = text == name or directory.rpartition("/")[2].casefold() in self._directory_names
            entry = self._search_index(text, text.split("/"), row) if text != name and is_known else None
        path, sample = entry or self._resolve_exact(name) or self._search_index(cell, name.split("/"), row)
        if self._is_excluded(path):
            return None
        # If only 007.bmp exists, the rows 7 and 007 are two samples, and one of them is missing.
        if (first_cell := self._cell_by_path.setdefault(path, text)) != text:
            raise InputError(
                f"{first_cell} and {cell} both resolve to {sample.display_path}. "
                "Add the missing file or keep one row."
            )
        return sample

    def _resolve_exact(self, text: str) -> tuple[str, Sample] | None:
        """Return the relative path and the sample if `text` exists under the root, and otherwise None.

        This avoids scanning the root, which can be as large as a home directory.
        """
        path = self._root / text
        if self._stack or not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on too long a name)
            return None
        name = normalize_unicode(Path(os.path.relpath(path, self._root)).as_posix())
        if path.is_dir():
            files = list_image_files(path, Diagnostics(), recursive=False)
            frames = [file for file in files if not self._is_excluded(f"{name}/{file.id}")]
            return (name, join_directories({name: frames}, path)[0]) if frames else None
        return (name, Sample(name, (path,))) if is_image_file(path) else None

    def _search_index(self, cell: str, parts: list[str], row: Collection[str]) -> tuple[str, Sample]:
        *directories, name = parts
        candidates = [
            entry
            for entry in self._index.get(get_index_key(name), [])
            if _has_common_suffix(directories, entry[0][:-1])
        ]
        for normalize in (str, str.casefold, _strip_padding):
            matches = [
                (path, sample)
                for path, sample in candidates
                if normalize(name) in (normalize(path[-1]), normalize(_strip_suffix(path[-1])))
            ]
            matches = [entry for entry in matches if not self._is_excluded("/".join(entry[0]))] or matches[:1]
            # If the cell includes directories, prefer the path that matches the most of them.
            depth = max((min(len(parts), len(path)) for path, _ in matches), default=0)
            matches = [(path, sample) for path, sample in matches if len(path) >= depth]
            counts = [sum(part in row for part in path[:-1]) for path, _ in matches]
            matches = [entry for entry, count in zip(matches, counts, strict=True) if count == max(counts)]
            if len(matches) == 1:
                return "/".join(matches[0][0]), matches[0][1]
            if matches:
                names = format_list("/".join(path) for path, _ in matches)
                raise InputError(f"{cell} could be {names}. Write the full path, or narrow it with --images.")
        raise InputError(
            f"no image {cell} is under {self._root}. Correct the row, or set the directory with --images."
        )

    @cached_property
    def _directory_names(self) -> set[str]:
        return {
            name.casefold() for entries in self._index.values() for path, _ in entries for name in path[:-1]
        }

    @cached_property
    def _index(self) -> dict[str, list[_Entry]]:
        all_files = list_image_files(self._root, Diagnostics())
        files = [file for file in all_files if not self._is_excluded(file.id)]
        if self._stack:
            files = skip_derived_images(files, self._layout, Diagnostics())
            stacks = join_by_name(files, self._stack, Diagnostics())
            stack_by_path = {path: stack for stack in stacks for path in stack.files}
            samples_by_name = {stack.id: stack for stack in stacks}
            samples_by_name |= {
                file.id: stack_by_path[file.files[0]] for file in files if file.files[0] in stack_by_path
            }
        else:
            directories = {name: frames for name, frames in group_by_directory(files).items() if name}
            samples_by_name = {stack.id: stack for stack in join_directories(directories, self._root)}
            samples_by_name |= {file.id: file for file in files}
        samples_by_name |= {file.id: file for file in all_files if self._is_excluded(file.id)}
        index = defaultdict(list)
        for name, sample in samples_by_name.items():
            parts = name.split("/")
            index[get_index_key(parts[-1])].append((parts, sample))
        return index


def _strip_suffix(name: str) -> str:
    return _SUFFIX_PATTERN.sub("", name) if is_image_name(name) else name


def _strip_padding(name: str) -> str:
    return _ZERO_PADDING_PATTERN.sub("", name.casefold())


def get_index_key(name: str) -> str:
    """Return `name` without its suffix, case and zero padding."""
    return _strip_padding(_strip_suffix(name))


def _has_common_suffix(cell_parts: list[str], path_parts: list[str]) -> bool:
    """Return whether one list of directories is a suffix of the other, ignoring case.

    The table may have been written on another machine, or may omit directories.
    """
    return all(
        cell_part.casefold() == path_part.casefold()
        for cell_part, path_part in zip(cell_parts[::-1], path_parts[::-1], strict=False)
    )
