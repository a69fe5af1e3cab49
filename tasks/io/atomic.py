"""Atomic writes and deletions that never touch a file that ensemble-search did not write."""

import hashlib
import json
import os
import secrets
import threading
from pathlib import Path

from tasks.io.output_kinds import (
    OUTPUT_LIST_FILE,
    OUTPUT_LIST_KEY,
    OutputKind,
    identify_content,
    identify_file,
    list_outputs,
    read_output_list,
)
from tasks.runtime.errors import InputError

_LIST_LOCK = threading.Lock()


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
    elif path.stat().st_size == 0 or is_output(path, kind):
        return
    else:
        problem = f"exists and is not an unmodified {kind or 'output'} file written by ensemble-search"
    raise InputError(f"{path} {problem}, so it is not replaced. Move it, or choose another output path.")


def write_atomic(path: Path, content: bytes | str) -> None:
    """Write `path` atomically, replacing only an earlier output of the same kind as `content`.

    The file enters the list of its directory, if that has one.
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
        if path.name != OUTPUT_LIST_FILE:
            _add_to_list(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def create_output_list(directory: Path, *names: str) -> None:
    """Have `directory` list every later output, and `names`, which are not written atomically."""
    digests = read_output_list(directory) or {}
    _write_list(directory, {name: [] for name in (*list_outputs(directory), *names)} | digests)


def remove_partial_files(*directories: Path) -> None:
    """Delete the temporary files that a killed `write_atomic` left directly in `directories`.

    The caller must hold the lock of their run, since another writer's file looks the same.
    """
    for directory in directories:
        for path in directory.glob(f".?*.{'[0-9a-f]' * 8}.partial"):
            if path.is_file(follow_symlinks=False):
                path.unlink(missing_ok=True)


def is_output(path: Path, kind: OutputKind | None) -> bool:
    """Return whether `path` is an output of `kind`, which may be deleted. None needs a listed digest."""
    if path.is_symlink() or not path.is_file():
        return False
    digests = (read_output_list(path.parent) or {}).get(path.name)
    is_unmodified = hash_file(path) in digests if digests else kind is not None
    return is_unmodified and identify_file(path) == kind


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _add_to_list(path: Path, temporary_path: Path) -> None:
    """List both versions of `path`, so that a kill before or after its replacement leaves a listed one."""
    with _LIST_LOCK:
        if (digests := read_output_list(path.parent)) is not None:
            versions = [file for file in (path, temporary_path) if path.suffix == ".csv" and file.exists()]
            _write_list(path.parent, digests | {path.name: sorted(set(map(hash_file, versions)))})


def _write_list(directory: Path, digests: dict[str, list[str]]) -> None:
    if digests != read_output_list(directory):
        write_atomic(directory / OUTPUT_LIST_FILE, json.dumps({OUTPUT_LIST_KEY: digests}, indent=2) + "\n")
