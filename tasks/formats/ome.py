"""OME-TIFF images that consist of several files."""

from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

from tasks.formats.readers.tiff import is_multi_file, list_plane_files, open_strict_tiff
from tasks.runtime.errors import InputError


def list_ome_files(path: Path) -> tuple[Path, ...]:
    """Return all files of the image that `path` belongs to, in plane order, including missing files."""
    try:
        with open_strict_tiff(path) as tiff:
            if not is_multi_file(tiff):
                return (path,)
            root = ElementTree.fromstring(tiff.ome_metadata or "")
    except Exception:  # Decoding fails on the same file, and reports it with all other problems.
        return (path,)

    uuid = root.get("UUID")
    if (metadata_reference := root.find("{*}BinaryOnly")) is not None:
        root = _read_metadata(
            path, path.parent / PureWindowsPath(metadata_reference.get("MetadataFile", "")).name
        )
    images = [list_plane_files(image) for image in root.iterfind("{*}Image")]
    matching_images = {
        tuple(files) for files in images if path.name in files or (uuid and uuid in files.values())
    }
    if len(matching_images) != 1:
        raise InputError(
            f"{path} is a part of {len(matching_images)} images of its OME-TIFF set. "
            "Export each image as one file."
        )
    file_names = matching_images.pop()
    if len(file_names) == 1:
        return (path,)
    if path.name not in file_names:
        raise InputError(
            f"{path} was renamed; its OME-TIFF set is {', '.join(file_names)}. Restore the names."
        )
    return tuple(path.parent / name for name in file_names)


def _read_metadata(image_path: Path, metadata_path: Path) -> ElementTree.Element:
    try:
        if metadata_path.suffix.lower() in (".ome", ".xml"):
            return ElementTree.parse(metadata_path).getroot()
        with open_strict_tiff(metadata_path) as tiff:
            return ElementTree.fromstring(tiff.ome_metadata or "")
    except Exception:
        raise InputError(
            f"{image_path} has its OME metadata in {metadata_path.name}, which is missing or damaged. "
            "Restore that file."
        ) from None
