"""Bundles: the minimal, portable subset of a run directory that prediction requires.

bundle.json           format, and the list of the other files
run.json              the run record, without settings and paths
ensemble.json
fingerprint.parquet   digests of the training images, from which no image or name can be recovered
weights/              weights of the selected members only
"""

import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import pyarrow as pa

from ensemble.artifacts.paths import (
    BUNDLE_FILE,
    ENSEMBLE_FILE,
    FINGERPRINT_FILE,
    ONNX_FILE,
    RUN_FILE,
    WEIGHTS_DIRECTORY,
)
from ensemble.artifacts.run_record import RunRecord
from ensemble.artifacts.schema import Fusion, VersionedRecord, write_ensemble
from tasks.discovery.layout import Layout
from tasks.io.atomic import check_output, hash_file, is_output, write_atomic
from tasks.io.output_kinds import OutputKind
from tasks.io.parquet import write_parquet
from tasks.runtime.errors import InputError

_OUTPUT_KINDS: dict[str, OutputKind] = {
    RUN_FILE: "run",
    ENSEMBLE_FILE: "ensemble",
    FINGERPRINT_FILE: "fingerprint",
}


class BundleManifest(VersionedRecord):
    files: tuple[str, ...]
    sha256: dict[str, str] = {}  # Digests of the ONNX files, which a user may optimize in place.


def write_bundle(
    output_directory: Path,
    record: RunRecord,
    ensemble: Fusion,
    weights: Mapping[str, Path | bytes],
    digests: Collection[str],
    add_files: Callable[[Path], object] | None = None,
) -> None:
    """Write a bundle atomically to `output_directory`, which is absent, empty or an earlier bundle.

    weights: maps each file name in weights/ to the file to copy, or to its content.
    digests: of the pixels of the training images.
    add_files: called with the staging directory before it is renamed; may write more files into it.
    """
    check_replaceable(output_directory)
    output_directory = output_directory.resolve()
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=f".{output_directory.name}.", dir=output_directory.parent
    ) as temporary_directory:
        staging = Path(temporary_directory, "new")
        backup = Path(temporary_directory, "old")
        write_atomic(staging / RUN_FILE, _strip_paths(record).model_dump_json(indent=2) + "\n")
        write_ensemble(staging / ENSEMBLE_FILE, ensemble)
        write_parquet(staging / FINGERPRINT_FILE, pa.table({"pixels": sorted(digests)}))
        (staging / WEIGHTS_DIRECTORY).mkdir()
        for name, source in weights.items():
            if isinstance(source, bytes):
                write_atomic(staging / WEIGHTS_DIRECTORY / name, source)
            else:
                shutil.copyfile(source, staging / WEIGHTS_DIRECTORY / name)
        if add_files:
            add_files(staging)
        sha256 = {path.name: hash_file(path) for path in sorted(staging.glob("*.onnx*"))}
        write_atomic(
            staging / BUNDLE_FILE,
            BundleManifest(files=_list_files(staging), sha256=sha256).model_dump_json(indent=2) + "\n",
        )

        check_replaceable(output_directory)  # Check again, since `add_files` may have taken minutes.
        try:
            if output_directory.exists():
                output_directory.rename(backup)
            staging.rename(output_directory)
        finally:
            if backup.exists() and not output_directory.exists():
                backup.rename(output_directory)


def check_replaceable(output_directory: Path) -> None:
    """Raise InputError if `output_directory` contains anything that an export did not write."""
    if not output_directory.exists() or (output_directory.is_dir() and not any(output_directory.iterdir())):
        return
    if not is_output(output_directory / BUNDLE_FILE, "bundle"):
        raise InputError(
            f"{output_directory} exists and is not a bundle, so it is not replaced. "
            "Choose a new directory for --out."
        )
    manifest = BundleManifest.read(output_directory / BUNDLE_FILE)
    for name in _list_files(output_directory):
        path = output_directory / name
        if name == BUNDLE_FILE or path.name == ".DS_Store":
            continue
        is_modified = path.is_symlink() or (
            name in manifest.sha256 and manifest.sha256[name] != hash_file(path)
        )
        if is_modified or name not in manifest.files:
            raise InputError(
                f"{output_directory} contains {name}, which the export did not write. "
                "Move that file, or choose a new directory for --out."
            )
        if not name.startswith(ONNX_FILE) and not is_output(path, "trial"):
            check_output(path, _OUTPUT_KINDS.get(name, "backbone"))


def _strip_paths(record: RunRecord) -> RunRecord:
    """Return `record` without its paths, sample filters and confounders, which may describe patients."""
    layout = Layout(
        **record.layout.model_dump(exclude={"images", "exclude", "where", "groups", "test_split"})
    )
    description = record.description and record.description.model_copy(update={"sources": {}, "where": ()})
    cleared: dict[str, object] = {"settings": {}, "steered": (), "data": None, "guidance": None}
    return record.model_copy(update=cleared | {"layout": layout, "description": description})


def _list_files(directory: Path) -> tuple[str, ...]:
    paths = (path for path in directory.rglob("*") if path.is_symlink() or not path.is_dir())
    return tuple(sorted(path.relative_to(directory).as_posix() for path in paths))
