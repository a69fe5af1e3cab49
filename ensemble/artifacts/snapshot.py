"""Reading one version of a run or bundle, without a lock, while another process may replace its files."""

from collections.abc import Callable
from pathlib import Path

from ensemble.artifacts.paths import ENSEMBLE_FILE, UPDATE_DIRECTORY
from ensemble.artifacts.run_record import find_pending_update


def read_snapshot[T](directory: Path, read: Callable[[Path], T]) -> T:
    """Return `read` of the directory that holds the current version, repeated until that is unchanged.

    `read` must keep the content that it needs, since the files may be replaced once it has returned.
    """
    while True:
        version = _get_version(directory)
        try:
            result = read(find_pending_update(directory) or directory)
        except Exception:
            # Files of two versions can fail in any way.
            if _get_version(directory) == version:
                raise
        else:
            if _get_version(directory) == version:
                return result


def _get_version(directory: Path) -> list[tuple[int, int] | None]:
    """Return the identities of the ensemble.json of a pending update and of the run, in this order.

    An update writes the first before it changes any file of the run, and replaces the second before it
    deletes the first. An export replaces the whole directory.
    """
    return [_get_identity(parent / ENSEMBLE_FILE) for parent in (directory / UPDATE_DIRECTORY, directory)]


def _get_identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
