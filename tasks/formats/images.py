"""Opening an image file of any supported format, with errors that name the file and the cause."""

import re
import textwrap
from collections.abc import Generator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType

from tasks.formats.limits import check_dimensions
from tasks.formats.pixels import OpenImage
from tasks.formats.registry import OME_ZARR, SIGNATURE_LENGTH, Reader, identify_format
from tasks.runtime.errors import InputError

_BYTES_LITERAL = re.compile(r"""\bb(['"])(?:\\.|(?!\1).)*\1?|(?:\\x[0-9a-f]{2})+""")
_MAX_CAUSE_LENGTH = 240


@contextmanager
def open_image(path: Path) -> Generator[OpenImage]:
    """Read the header of `path` and yield the undecoded image.

    Any failure, here or in `decode`, is raised as an InputError that names the file.
    """
    try:
        with _import_reader(path).open_file(path) as image:
            check_dimensions(path, image.frame_count, image.height, image.width)
            yield image
    except InputError:
        raise
    except Exception as error:  # Decoders raise arbitrary exception types on corrupt input.
        if isinstance(error, FileNotFoundError) and not path.exists():
            raise InputError(f"{path} is missing. Restore it, or remove its sample's other files.") from None
        raise InputError(f"{path} cannot be read: {_format_cause(error)}. Replace or remove it.") from None


def _import_reader(path: Path) -> ModuleType:
    reader = OME_ZARR if path.is_dir() else _select_file_reader(path)
    try:
        return import_module(f"tasks.formats.readers.{reader.module}")
    except ModuleNotFoundError as error:
        target = f".[{reader.extra}]" if reader.extra else "."
        raise InputError(
            f"{path} is in the {reader.name} format, which needs the package {error.name}. "
            f'In the ensemble-search source directory, run: pip install "{target}"'
        ) from None


def _select_file_reader(path: Path) -> Reader:
    with path.open("rb", buffering=0) as file:
        header = file.read(SIGNATURE_LENGTH)
    if not header:
        raise InputError(f"{path} is empty (0 bytes). Copy it again or remove it.")
    file_format = identify_format(path.name, header)
    if not isinstance(file_format, Reader):
        raise InputError(f"{path} has an unsupported format. {file_format.advice}")
    return file_format


def _format_cause(error: Exception) -> str:
    """Return the message of `error` as one short line, without the file content that decoders quote."""
    text = _BYTES_LITERAL.sub("…", str(error))
    text = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.shorten(text, _MAX_CAUSE_LENGTH, placeholder=" …").rstrip(".") or type(error).__name__
