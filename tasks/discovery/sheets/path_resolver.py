"""Resolving a cell of a sheet to one file or one directory of frames."""

import os
import re
from collections import defaultdict
from collections.abc import Container
from functools import cached_property
from pathlib import Path
from urllib.parse import parse_qs, unquote

from tasks.discovery.channel_files import join_by_name
from tasks.discovery.derived_images import skip_derived_images
from tasks.discovery.frames import join_directories
from tasks.discovery.layout import Layout
from tasks.discovery.sample import Listing, Sample, group_samples
from tasks.discovery.splits import get_split_kind
from tasks.discovery.walk import is_image_file, is_image_name, list_image_files
from tasks.formats.registry import find_unsupported_format
from tasks.runtime.errors import InputError
from tasks.runtime.text import format_list, normalize_unicode

_ZERO_PADDING_PATTERN = re.compile(r"(?<!\d)0+(?=\d)")
_SUFFIX_PATTERN = re.compile(r"(\.ome|\.nii)?\.\w+$", re.IGNORECASE)
_URL_PATTERN = re.compile(r"\w{2,}://|/data/(?:local-files|upload)/")  # The paths are Label Studio's.

type _Entry = tuple[str, Sample]  # A relative path, and the sample that it belongs to.


class PathResolver:
    """A resolver for cells that may be Windows paths, or omit directories, the suffix or zero padding."""

    def __init__(self, root: Path, layout: Layout) -> None:
        if not root.is_dir():
            raise InputError(f"--images {root} is not a directory. Pass the directory of the images.")
        self._root = root
        self._layout = layout
        self._cell_by_path: dict[str, str] = {}  # path → the first cell that resolved to it

    def resolve_cell(self, cell: str, directory: str, hints: Container[str]) -> Sample:
        """Return the sample that `cell` refers to in `directory`. An excluded one need not exist.

        Raise InputError unless exactly one sample matches, or lies in directories that `hints` names.
        """
        name = os.path.normpath(self._decode_url(cell).replace("\\", "/"))
        text = os.path.normpath(f"{directory}/{name}".replace("\\", "/")) if directory else name
        if directory and "/" in name and not self._resolve_exact(text):  # The cell includes its directory.
            text = name
        if self._layout.is_excluded(text):
            return Sample(text, ())
        if file_format := find_unsupported_format(text):
            raise InputError(f"{cell} has an unsupported format. {file_format.advice}")
        path, sample = self._resolve_exact(text) or self._search_index(text, hints)
        if self._layout.is_excluded(path):
            return Sample(path, ())
        # If only 007.bmp exists, the rows 7 and 007 are two samples, and one of them is missing.
        if (first := self._cell_by_path.setdefault(path, text)) != text:
            raise InputError(f"{first} and {cell} both resolve to {path}. Add the missing file.")
        return sample

    def _decode_url(self, cell: str) -> str:
        if not _URL_PATTERN.match(cell) or self._resolve_exact(cell):
            return cell
        path, _, query = cell.partition("?")
        if "/data/upload/" not in path:
            return parse_qs(query).get("d", [unquote(path)])[0]
        name = unquote(path).rpartition("/")[2]  # The uploaded copy has a prefix, which the original lacks.
        return name if get_index_key(name) in self._index else re.sub(r"^[\da-f]{8}-", "", name)

    def _resolve_exact(self, text: str) -> _Entry | None:
        """Return the entry if `text` exists. This avoids scanning a root as large as a home directory."""
        path = self._root / text
        if self._layout.stack or not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on long names)
            return None
        name = normalize_unicode(Path(os.path.relpath(path, self._root)).as_posix())
        if path.is_dir():
            frames = list_image_files(path, Listing(self._layout), f"{name}/", recursive=False)
            return (name, join_directories({name: frames}, path)[0]) if frames else None
        return (name, Sample(name, (path,))) if is_image_file(path) else None

    def _search_index(self, text: str, hints: Container[str]) -> _Entry:
        """Return the entry with the closest spelling, and the most directories of `text` and `hints`."""
        *directories, name = text.split("/")
        entries_by_rank = defaultdict(list)
        for path, sample in self._index.get(get_index_key(name), []):
            *parents, last = path.split("/")
            forms = str, str.casefold, _strip_padding
            spellings = [form(name) in (form(last), form(_strip_suffix(last))) for form in forms]
            # The sheet may have been written on another machine, or may omit directories.
            pairs = list(zip(directories[::-1], parents[::-1], strict=False))
            if any(spellings) and all(first.casefold() == second.casefold() for first, second in pairs):
                hint_count = sum(part in hints or get_split_kind(part) in hints for part in parents)
                rank = *spellings, not self._layout.is_excluded(path), len(pairs), hint_count
                entries_by_rank[rank].append((path, sample))
        if not entries_by_rank:
            raise InputError(
                f"no image {text} is under {self._root}. Correct the row, set the directory with --images, "
                "or omit the row with --exclude."
            )
        first, *others = entries = entries_by_rank[max(entries_by_rank)]
        if others and not self._layout.is_excluded(first[0]):
            names = format_list(sample.id for _, sample in entries)
            raise InputError(f"{text} could be {names}. Write the full path, or use --images or --exclude.")
        return first

    @cached_property
    def _index(self) -> dict[str, list[_Entry]]:
        all_files = list_image_files(self._root, Listing(Layout()))
        files = [file for file in all_files if not self._layout.is_excluded(file.id)]
        if stack := self._layout.stack:
            listing = Listing(self._layout)
            stacks = join_by_name(skip_derived_images(files, listing), stack, listing)
            owners = {path: sample for sample in stacks for path in sample.files}
            entries = [(file.id, owners[file.files[0]]) for file in files if file.files[0] in owners]
        else:
            directories = group_samples([file for file in files if file.parent_id], lambda f: f.parent_id)
            stacks = join_directories(directories, self._root)
            entries = [(file.id, file) for file in files]
            # A row may name the patient in PATIENT/STUDY/SERIES.
            entries += [(p.as_posix(), s) for s in stacks if s.is_series for p in Path(s.id).parents[:-1]]
        entries += [(sample.id, sample) for sample in stacks]
        entries += [(file.id, file) for file in all_files if self._layout.is_excluded(file.id)]
        index = defaultdict(list)
        for path, sample in dict.fromkeys(entries):
            index[get_index_key(path.rpartition("/")[2])].append((path, sample))
        return index


def _strip_suffix(name: str) -> str:
    return _SUFFIX_PATTERN.sub("", name) if is_image_name(name) else name


def _strip_padding(name: str) -> str:
    return _ZERO_PADDING_PATTERN.sub("", name.casefold())


def get_index_key(name: str) -> str:
    """Return `name` without its suffix, case and zero padding."""
    return _strip_padding(_strip_suffix(name))
