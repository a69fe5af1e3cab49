"""Discovery of samples to classify. Their layout defaults to that of the training data."""

from collections.abc import Collection, Generator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path

from numpy.typing import ArrayLike

from ensemble.artifacts.run_record import RunRecord
from tasks.discovery.arrays import has_paths, stage_arrays
from tasks.discovery.containers.parquet import read_column_names
from tasks.discovery.layout import Layout
from tasks.discovery.sample import Diagnostics, Sample
from tasks.discovery.scan import Manifest, list_samples
from tasks.formats.encoding import Encoding
from tasks.io.tables import TABLE_SUFFIXES, normalize_header, read_table
from tasks.runtime.errors import InputError
from tasks.runtime.text import compile_pattern, format_count, format_list, get_first_capture


def list_new_samples(data: Path, layout: Layout, record: RunRecord) -> Manifest:
    """Return the manifest of `data`. If `layout.groups` is set, every sample has a group."""
    if not data.exists():
        raise InputError(f"{data} does not exist. Pass a sample, a directory or a label table.")
    training_layout = record.layout
    inherited = {
        "stack": layout.stack or training_layout.stack,
        "subfolders": layout.subfolders or training_layout.subfolders,
        "exclude": layout.exclude or training_layout.exclude,
        "path_column": layout.path_column or _get_inherited_columns(training_layout.path_column, data),
        "label_column": layout.label_column or _get_inherited_columns(training_layout.label_column, data),
    }
    manifest = list_samples(
        data, layout.model_copy(update=inherited), labelled=False, encoding=record.encoding
    )
    return (
        replace(manifest, samples=_assign_groups(manifest.samples, layout.groups))
        if layout.groups
        else manifest
    )


@contextmanager
def stage_samples(samples: Collection[ArrayLike | PathLike[str]], encoding: Encoding) -> Generator[Manifest]:
    """Yield the manifest of arrays or paths, in their order. Each sample's id is its index."""
    with ExitStack() as stack:
        if has_paths(samples):
            manifests = [
                list_samples(Path(str(path)), Layout(), labelled=False, encoding=encoding) for path in samples
            ]
            for manifest in manifests:
                if len(manifest.samples) > 1 or manifest.diagnostics.problems:
                    raise InputError(
                        f"{manifest.data_path} is not one sample. List files, or directories of frames."
                    )
        else:
            manifests = [list_samples(stack.enter_context(stage_arrays(samples)), Layout(), labelled=False)]
        listed = (sample for manifest in manifests for sample in manifest.samples)
        diagnostics = Diagnostics(problems=manifests[0].diagnostics.problems)
        indexed = [replace(sample, id=str(row)) for row, sample in enumerate(listed)]
        yield replace(manifests[0], samples=indexed, diagnostics=diagnostics)


def _get_inherited_columns(columns: str | None, data: Path) -> str | None:
    """Return `columns` if `data` is a label table that has all of them, and otherwise None."""
    suffix = data.suffix.lower()
    if suffix == ".zip":  # Its table is not known before it is extracted.
        return columns
    if not columns or suffix not in TABLE_SUFFIXES or not data.is_file():
        return None
    names = columns.split(",")
    table_columns = read_column_names(data) if suffix == ".parquet" else list(read_table(data, names).columns)
    headers = set(map(normalize_header, table_columns))
    return columns if set(map(normalize_header, names)) <= headers else None


def _assign_groups(samples: list[Sample], by: str) -> list[Sample]:
    reason = "is a column with empty cells for"
    if not any(sample.group for sample in samples):
        pattern = compile_pattern("--by", by)
        reason = "is not a column of a label table, and does not match"
        samples = [replace(sample, group=get_first_capture(pattern.search(sample.id))) for sample in samples]
    if ungrouped_ids := [sample.id for sample in samples if sample.group is None]:
        raise InputError(
            f"--by '{by}' {reason} {format_count(len(ungrouped_ids), 'id')}: {format_list(ungrouped_ids)}. "
            "Every sample needs a group."
        )
    return samples
