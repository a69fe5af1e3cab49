"""Extracting a zip archive, and locating the data in it."""

import shutil
import stat
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from tasks.discovery.containers.staging import check_expansion, create_staging_directory
from tasks.discovery.walk import is_image_name, is_system_name
from tasks.io.tables import TABLE_SUFFIXES
from tasks.runtime.errors import InputError

_MAX_DEPTH = 64


def extract_archive(path: Path) -> Path:
    """Return a temporary directory with the entries of `path`. All are validated before one is written."""
    directory = create_staging_directory(path)
    source = path
    try:
        with zipfile.ZipFile(path, metadata_encoding="utf-8") as archive:
            entries = archive.infolist()
            # zipfile stops reading an entry at its declared size, so this sum is an upper bound.
            check_expansion(path, directory, len(entries), sum(entry.file_size for entry in entries))
            names = [_validate_entry(path, entry) for entry in entries]
            for entry, name in zip(entries, names, strict=True):
                if entry.filename.endswith(("/", "\\")):
                    continue
                source = path / name
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                with archive.open(entry) as reader, (directory / name).open("xb") as writer:
                    shutil.copyfileobj(reader, writer)
    except FileExistsError:
        raise InputError(f"{source} occurs twice in the archive. Create the archive again.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} has names that are not UTF-8. Extract it and pass the directory.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else str(error).partition(" b'")[0]
        raise InputError(f"{source} cannot be extracted: {cause}. Copy or create the file again.") from None
    return directory


def _validate_entry(path: Path, entry: zipfile.ZipInfo) -> Path:
    """Return the relative path of `entry`, or raise InputError if it cannot be extracted safely."""
    name = PureWindowsPath(entry.filename)  # Accepts both separators.
    if name.anchor or any(part == ".." or PureWindowsPath(part).drive for part in name.parts):
        cause = "is outside the archive's directory. Create the archive again with relative paths"
    elif stat.S_ISLNK(entry.external_attr >> 16):
        cause = "is a symbolic link, which can lead outside the archive. Store the file itself"
    elif len(name.parts) > _MAX_DEPTH:
        cause = f"exceeds the limit of {_MAX_DEPTH} directory levels. Create the archive again"
    elif entry.flag_bits & 1:
        cause = "is encrypted. Extract the archive and pass the directory"
    elif entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        # zipfile does not bound the memory that other methods use.
        cause = "uses a compression method other than Deflate. Extract the archive and pass the directory"
    else:
        return Path(*name.parts)
    raise InputError(f"{path}: the entry {entry.filename[:200]!r} {cause}.")


def find_data_directory(directory: Path) -> Path:
    """Return the directory of an extracted archive, without the directories that only enclose the data."""
    paths = [path for path in directory.iterdir() if not is_system_name(path.name)]
    paths = [path for path in paths if _is_directory_or_sheet(path) or is_image_name(path.name)]
    if len(paths) == 1 and paths[0].is_dir() and any(map(_is_directory_or_sheet, paths[0].iterdir())):
        return directory if is_image_name(paths[0].name) else find_data_directory(paths[0])
    return directory


def _is_directory_or_sheet(path: Path) -> bool:
    is_sheet = path.suffix.lower() in TABLE_SUFFIXES - {".json"}
    return is_sheet or (path.is_dir() and not is_image_name(path.name))
