"""Discovery of samples to classify. Their layout defaults to that of the training data."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from ensemble.artifacts.run_record import RunRecord
from tasks.discovery.layout import Description, Layout
from tasks.discovery.scan import Manifest, list_samples
from tasks.discovery.sources import capture_values
from tasks.runtime.errors import InputError

type Units = str | Collection[object] | None  # A column or pattern, "none", or each sample's unit.


def list_new_samples(data: Path, layout: Layout, record: RunRecord) -> Manifest:
    """Return the manifest of `data`, read as the run's data was unless `layout` overrules that.

    If `layout.groups` is set, every sample has a group.
    """
    if not data.exists():
        raise InputError(f"{data} does not exist. Pass a sample, a directory or a sheet.")
    training = record.layout
    description = record.description or Description(
        path_column=training.path_column, label_column=training.label_column
    )
    options = {
        name: getattr(layout, name) or getattr(training, name) for name in ("stack", "subfolders", "exclude")
    }
    if not (description.label_column or layout.label_column):
        options["labels"] = layout.labels or training.labels
    manifest = list_samples(
        data,
        layout.model_copy(update=options),
        labelled=False,
        encoding=record.encoding,
        training=description,
    )
    if not layout.groups:
        return manifest
    groups, _, problems = capture_values(manifest.samples, "--by", layout.groups)
    if problems:
        raise InputError(problems[0])
    samples = [replace(sample, group=group) for sample, group in zip(manifest.samples, groups, strict=True)]
    return replace(manifest, samples=samples)


def list_units(manifest: Manifest, units: Units) -> list[str] | None:
    """Return each sample's unit, or None if each sample is classified alone."""
    samples = manifest.samples
    if units is None or (isinstance(units, str) and (units in ("", "none") or len(samples) == 1)):
        return None
    if isinstance(units, str):
        names, _, problems = capture_values(samples, "--unit", units)
        if problems:
            raise InputError(f"{problems[0]} To classify each sample alone, pass --unit none.")
        units = names
    if len(units) != len(samples):
        raise InputError(f"There are {len(samples):,} samples, but {len(units):,} units.")
    return list(map(str, units))
