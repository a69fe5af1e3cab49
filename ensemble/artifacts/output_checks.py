"""The output directory check that the `search` and `select` commands both use."""

from pathlib import Path

from ensemble.artifacts.paths import BUNDLE_FILE
from tasks.io.atomic import is_output
from tasks.runtime.errors import InputError


def check_not_bundle(directory: Path) -> None:
    """Raise InputError if `directory` is a bundle, whose files only an export may replace."""
    if is_output(directory / BUNDLE_FILE, "bundle"):
        raise InputError(f"{directory} is an exported bundle, so it is not modified. Choose another --out.")
