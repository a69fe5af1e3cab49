"""Listing the image files under a directory, and recording why each other file is skipped."""

import os
from collections.abc import Container
from pathlib import Path

from tasks.discovery.sample import EXCLUDED_REASON, Listing, Sample
from tasks.formats import registry
from tasks.runtime.text import get_natural_sort_key, normalize_unicode

NOT_IMAGE_REASON = "not an image"
_SYSTEM_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "dicomdir"}
_ZARR_METADATA_NAMES = {".zgroup", ".zarray", "zarr.json"}
_COPY_SUFFIXES = sum((reader.suffixes for reader in registry.READERS if not reader.is_often_converted), ())


def is_image_name(name: str) -> bool:
    """Return whether `name` has the suffix of a supported image format."""
    return name.lower().endswith(registry.IMAGE_SUFFIXES)


def is_image_file(path: Path) -> bool:
    """Return whether `path` has a supported suffix, or is DICOM with a name such as IM0001 or 1.2.840.7."""
    if is_image_name(path.name) or (path.suffix and not path.suffix[-1].isdecimal()) or not path.is_file():
        return is_image_name(path.name)
    try:
        with path.open("rb") as file:
            return registry.DICOM.matches_header(file.read(registry.SIGNATURE_LENGTH))
    except OSError:
        return False


def is_system_name(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


def list_image_files(
    directory: Path, listing: Listing, prefix: str = "", *ancestors: Path, recursive: bool = True
) -> list[Sample]:
    """Return one unlabelled sample per image file, in natural order. Each id starts with `prefix`.

    Symbolic links are followed. A Zarr directory counts as one file, and may be `directory` itself.
    """
    if (resolved_path := directory.resolve()) in ancestors:
        listing.skipped[str(directory)] = "a symbolic link to an ancestor directory"
        return []
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: get_natural_sort_key(entry.name))
    except OSError as error:
        listing.problems.append(f"{directory} cannot be opened: {error.strerror}.")
        return []
    names = {entry.name.lower() for entry in entries}
    if names & _ZARR_METADATA_NAMES:
        return [Sample(prefix[:-1] or normalize_unicode(resolved_path.name), (directory,))]
    samples = []
    for entry in entries:
        path = directory / entry.name
        sample_id = prefix + normalize_unicode(entry.name)
        if is_system_name(entry.name):
            listing.skipped[str(path)] = "a hidden or system file"
        elif listing.layout.is_excluded(sample_id):
            listing.skipped[str(path)] = EXCLUDED_REASON
        elif entry.name.encode(errors="replace").decode() != entry.name:
            listing.problems.append(f"The name of {entry.path!a} is not valid Unicode. Rename it.")
        elif not entry.is_dir() or entry.name.lower().endswith(".zarr"):
            # Parsing `path` is slow, so the name decides for the common formats.
            if entry.name.lower().endswith(_COPY_SUFFIXES) or _check_file(path, names, listing):
                samples.append(Sample(sample_id, (path,)))
        elif recursive:
            samples += list_image_files(path, listing, f"{sample_id}/", *ancestors, resolved_path)
    if prefix and not samples:
        listing.skipped[str(directory)] = "a directory without images"
    return samples


def _check_file(path: Path, sibling_names: Container[str], listing: Listing) -> bool:
    """Return whether a file of a less common format is a sample, and otherwise record why it is not."""
    other = registry.find_unsupported_format(path.name)
    stems = path.name.lower(), Path(path.name.lower().removesuffix(".gz")).stem
    suffixes = ".ome.tif", ".ome.tiff", *_COPY_SUFFIXES
    if not (is_image_file(path) or (other and other.is_always_image)):
        listing.skipped[str(path)] = f"{other.name} files are not read" if other else NOT_IMAGE_REASON
    elif any(stem + suffix in sibling_names for stem in stems for suffix in suffixes):
        listing.skipped[str(path)] = "a converted copy exists"
    elif other:
        listing.problems.append(f"{path} has an unsupported format. {other.advice}")
    else:
        return True
    return False
