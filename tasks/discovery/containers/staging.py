"""The temporary directories into which containers are expanded, and the limits on their size."""

import shutil
from collections.abc import Generator, Iterable
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from tempfile import TemporaryDirectory

from tasks.runtime.errors import InputError

MAX_ENTRIES = 1_000_000
MAX_EXPANSION_RATIO = 100
MIN_EXPANSION_LIMIT = 250_000_000  # bytes

# The cleanup stack, and the container of each temporary directory.
_scope: ContextVar[tuple[ExitStack, dict[Path, Path]]] = ContextVar("staging_scope")


@contextmanager
def stage_containers() -> Generator[None]:
    """Allow containers to be listed inside this block, and delete their temporary files at its end.

    In an InputError raised inside the block, each temporary directory is replaced by its container's path.
    """
    with ExitStack() as exit_stack, _scope.set((exit_stack, {})):
        try:
            yield
        except InputError as error:
            error.args = (restore_paths(str(error)),)
            raise


def create_staging_directory(container: Path) -> Path:
    """Return an empty directory that exists until the enclosing `stage_containers` block ends."""
    if (scope := _scope.get(None)) is None:
        raise InputError(f"{container} is a whole data set. Pass one image file or one directory of frames.")
    exit_stack, containers = scope
    temporary_directory = TemporaryDirectory(prefix="ensemble-search-", ignore_cleanup_errors=True)
    directory = Path(exit_stack.enter_context(temporary_directory))
    containers[directory] = container
    return directory


def check_staged_files(archive: Path, files: Iterable[Path]) -> None:
    """Raise InputError if one of `files`, which a sheet in `archive` names, was not expanded from it."""
    for file in files:
        if not any(file.resolve().is_relative_to(directory.resolve()) for directory in _scope.get()[1]):
            raise InputError(f"A sheet in {archive} names {file}, which is outside the archive. Correct it.")


def restore_paths(message: str) -> str:
    """Return `message` with each temporary directory replaced by the path of its container."""
    if scope := _scope.get(None):
        for directory, container in reversed(scope[1].items()):
            message = message.replace(str(directory), str(container))
    return message


def get_expansion_limit(container: Path) -> int:
    """Return the number of bytes to which `container` may expand."""
    return max(MIN_EXPANSION_LIMIT, MAX_EXPANSION_RATIO * container.stat().st_size)


def check_expansion(container: Path, directory: Path, entry_count: int, byte_count: int) -> None:
    """Raise InputError if expanding `container` exceeds a limit or the free space in `directory`."""
    remedy = "If you trust it, extract its images and pass their directory."
    if entry_count > MAX_ENTRIES:
        raise InputError(f"{container} has {entry_count:,} entries; the limit is {MAX_ENTRIES:,}. {remedy}")
    if byte_count > (limit := get_expansion_limit(container)):
        raise InputError(
            f"{container} expands to at least {byte_count:,} bytes; the limit is {limit:,} (the larger of "
            f"{MAX_EXPANSION_RATIO} times its size and {MIN_EXPANSION_LIMIT // 10**6} MB). {remedy}"
        )
    if byte_count > (free_bytes := shutil.disk_usage(directory).free):
        raise InputError(
            f"{container} expands to {byte_count:,} bytes, but {directory.parent} has {free_bytes:,} free. "
            "Set TMPDIR to a directory on a larger disk."
        )
