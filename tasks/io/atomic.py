"""Atomic writes and deletions that never touch a file that ensemble-search did not write."""

import os
import secrets
from pathlib import Path

from tasks.io.output_kinds import OutputKind, identify_content, identify_file
from tasks.runtime.errors import InputError


def check_output(path: Path, kind: OutputKind | None) -> None:
    """Raise InputError unless `path` is absent, empty or an earlier output of `kind`.

    A command calls this for each of its outputs before any work. `write_atomic` checks again.
    """
    if path.is_symlink():
        problem = "is a symbolic link"
    elif not path.exists():
        return
    elif not path.is_file():
        problem = "is not a regular file"
    elif path.stat().st_size == 0 or (kind and identify_file(path) == kind):
        return
    else:
        problem = f"exists and is not an unmodified {kind or 'output'} file written by ensemble-search"
    raise InputError(f"{path} {problem}, so it is not replaced. Move it, or choose another output path.")


def write_atomic(path: Path, content: bytes | str) -> None:
    """Write `path` atomically, replacing only an earlier output of the same kind as `content`.

    Content of a kind that `tasks.io.output_kinds` does not list replaces nothing.
    """
    content = content.encode() if isinstance(content, str) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    # The leading dot hides an orphaned file from readers that open a directory as one table.
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with temporary_path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists(follow_symlinks=False):
            check_output(path, identify_content(path.name, content))
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_partial_files(*directories: Path) -> None:
    """Delete the temporary files that a killed `write_atomic` left directly in `directories`.

    The caller must hold the lock of their run, since another writer's file looks the same.
    """
    for directory in directories:
        for path in directory.glob(f".?*.{'[0-9a-f]' * 8}.partial"):
            if path.is_file(follow_symlinks=False):
                path.unlink(missing_ok=True)


def is_output(path: Path, kind: OutputKind) -> bool:
    """Return whether `path` is an output of `kind`, and so may be deleted."""
    return not path.is_symlink() and path.is_file() and identify_file(path) == kind
