"""Listing the image files under a directory, and recording why each other file is skipped."""

import os
from collections import Counter, defaultdict
from collections.abc import Container
from pathlib import Path

from tasks.discovery.exclusion import EXCLUDED_REASON, PathPredicate
from tasks.discovery.sample import Diagnostics, Sample
from tasks.formats.registry import (
    DICOM,
    IMAGE_SUFFIXES,
    READERS,
    SIGNATURE_LENGTH,
    find_reader_by_name,
    find_unsupported_format,
)
from tasks.runtime.text import format_count, format_list, get_natural_sort_key, normalize_unicode

NOT_IMAGE_REASON = "not an image"
_SYSTEM_NAMES = frozenset(
    {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "dicomdir"}
)
_ZARR_METADATA_NAMES = frozenset({".zgroup", ".zarray", "zarr.json"})
_COPY_SUFFIXES = tuple(
    suffix for reader in READERS if not reader.is_often_converted for suffix in reader.suffixes
)


def is_image_name(name: str) -> bool:
    """Return whether `name` has the suffix of a supported image format."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_image_file(path: Path) -> bool:
    """Return whether `path` has the suffix of a supported format, or is a DICOM file without a suffix."""
    return is_image_name(path.name) or _is_dicom_without_suffix(path)


def get_conversion_advice(name: str) -> str | None:
    """Return the format's name and conversion instructions if `name` has an unsupported image format."""
    file_format = find_unsupported_format(name)
    return file_format.advice if file_format else None


def list_image_files(
    root: Path, diagnostics: Diagnostics, *, recursive: bool = True, is_excluded: PathPredicate | None = None
) -> list[Sample]:
    """Return one unlabelled sample per image file, in natural order. Symbolic links are followed.

    A Zarr directory counts as one file, and may be `root` itself.
    """
    samples: list[Sample] = []
    other_paths: list[Path] = []

    def add_file(path: Path, sample_id: str, sibling_names: Container[str]) -> None:
        reader = find_reader_by_name(sample_id)  # Parsing `path` for its name is slow.
        if reader and not reader.is_often_converted:
            samples.append(Sample(sample_id, (path,)))
            return
        unsupported_format = find_unsupported_format(path.name)
        is_readable = reader is not None or _is_dicom_without_suffix(path)
        if not is_readable and not (unsupported_format and unsupported_format.is_always_image):
            other_paths.append(path)
            diagnostics.skipped[str(path)] = (
                f"{unsupported_format.name} files are not read" if unsupported_format else NOT_IMAGE_REASON
            )
        elif _has_converted_copy(path.name, sibling_names):
            diagnostics.skipped[str(path)] = "a converted copy exists"
        elif unsupported_format:
            diagnostics.problems.append(f"{path} has an unsupported format. {unsupported_format.advice}")
        else:
            samples.append(Sample(sample_id, (path,)))

    def visit_directory(directory: Path, prefix: str, ancestors: frozenset[Path]) -> None:
        if (resolved_path := directory.resolve()) in ancestors:
            diagnostics.skipped[str(directory)] = "a symbolic link to an ancestor directory"
            return
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: get_natural_sort_key(entry.name))
        except OSError as error:
            diagnostics.problems.append(f"{directory} cannot be opened: {error.strerror}.")
            return
        names = {entry.name.lower() for entry in entries}
        if names & _ZARR_METADATA_NAMES:
            samples.append(Sample(prefix[:-1] or normalize_unicode(resolved_path.name), (directory,)))
            return
        initial_count = len(samples)
        for entry in entries:
            name = entry.name
            if name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES:
                diagnostics.skipped[entry.path] = "a hidden or system file"
            elif is_excluded and is_excluded(prefix + normalize_unicode(name)):
                diagnostics.skipped[entry.path] = EXCLUDED_REASON
            elif name.encode(errors="replace").decode() != name:
                diagnostics.problems.append(f"The name of {entry.path!a} is not valid Unicode. Rename it.")
            elif not entry.is_dir() or name.lower().endswith(".zarr"):
                add_file(directory / name, prefix + normalize_unicode(name), names)
            elif recursive:
                visit_directory(
                    directory / name, f"{prefix}{normalize_unicode(name)}/", ancestors | {resolved_path}
                )
        if prefix and len(samples) == initial_count:
            diagnostics.skipped[str(directory)] = "a directory without images"

    visit_directory(root, "", frozenset())
    if other_paths and not samples:
        diagnostics.problems += _describe_other_files(root, other_paths)
    return samples


def _is_dicom_without_suffix(path: Path) -> bool:
    """Return whether `path` is a DICOM file with a name such as IM0001, or a UID such as 1.2.840.7."""
    if (path.suffix and not path.suffix[-1].isdecimal()) or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return DICOM.matches_header(file.read(SIGNATURE_LENGTH))
    except OSError:
        return False


def _has_converted_copy(name: str, sibling_names: Container[str]) -> bool:
    """Return whether the lowercase `sibling_names` include `name` with the suffix of a common format."""
    name = name.lower()
    return any(
        stem + suffix in sibling_names
        for stem in (name, Path(name.removesuffix(".gz")).stem)
        for suffix in (".ome.tif", ".ome.tiff", *_COPY_SUFFIXES)
    )


def _describe_other_files(root: Path, paths: list[Path]) -> list[str]:
    """Return problems that name the formats of `paths`, the only files under `root`."""
    paths_by_advice = defaultdict(list)
    for path in paths:
        if advice := get_conversion_advice(path.name):
            paths_by_advice[advice].append(path)
    if paths_by_advice:
        return [
            f"{root} contains {format_count(len(files), 'file')} of an unsupported format, "
            f"such as {files[0]}. {advice}"
            for advice, files in paths_by_advice.items()
        ]
    counts = Counter(path.suffix.lower() or "no suffix" for path in paths)
    suffixes = format_list(f"{suffix} ({count:,})" for suffix, count in counts.most_common())
    return [
        f"{root} contains no usable images, only files of other formats: {suffixes}. "
        "Check the path, or convert them to TIFF or PNG."
    ]
