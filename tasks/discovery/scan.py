"""Listing the samples of a directory or a label table, without decoding pixels."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from tasks.discovery.containers.archive import extract_archive, find_data_directory
from tasks.discovery.containers.npz import list_npz_samples
from tasks.discovery.containers.parquet import has_embedded_images, list_parquet_samples
from tasks.discovery.containers.staging import is_staged, restore_paths
from tasks.discovery.derived_images import skip_derived_images
from tasks.discovery.directories import list_directory_samples
from tasks.discovery.exclusion import EXCLUDED_REASON, compile_exclusion
from tasks.discovery.frames import is_numbered, match_channels, resample_series
from tasks.discovery.label_tables.labels import check_class_labels, find_spelling_conflicts
from tasks.discovery.label_tables.rows import list_table_samples, read_label_table, record_unlisted_files
from tasks.discovery.layout import Description, Layout
from tasks.discovery.multi_file import complete_ome_sets
from tasks.discovery.sample import Diagnostics, Listing, Sample
from tasks.discovery.sources import assign_groups
from tasks.discovery.splits import separate_test_samples
from tasks.discovery.table_search import list_inner_table_samples
from tasks.discovery.walk import get_conversion_advice, is_image_file, list_image_files
from tasks.formats.encoding import Encoding
from tasks.io.tables import TABLE_SUFFIXES
from tasks.runtime.errors import InputError
from tasks.runtime.text import find_majority, format_list, normalize_unicode

_MAX_PROBLEMS_SHOWN = 40


@dataclass(frozen=True)
class Manifest:
    """The listed samples. `load_dataset` raises their problems together with those found by decoding."""

    data_path: Path
    samples: list[Sample]
    diagnostics: Diagnostics
    frame_kind: Literal["lights", "channels"] | None  # None: channels, unless the samples are single images
    is_labelled: bool
    test: Manifest | None = None
    channel_names: tuple[str, ...] = ()
    description: Description = field(default_factory=Description)

    def iter_chunks(self, size: int) -> Iterator[Manifest]:
        """Yield manifests of at most `size` samples, in order. Only the first has the diagnostics."""
        for start in range(0, len(self.samples), size):
            diagnostics = Diagnostics() if start else self.diagnostics
            yield replace(
                self, samples=self.samples[start : start + size], diagnostics=diagnostics, test=None
            )


def list_samples(
    data: Path,
    layout: Layout,
    *,
    labelled: bool = True,
    encoding: Encoding | None = None,
    stored_encoding: Encoding | None = None,
    training: Description | None = None,
) -> Manifest:
    """Return the manifest of a directory of class directories, a label table or a container.

    The samples of a container must be listed and decoded inside one `stage_containers` block.

    labelled: if False, `data` may also be one sample or a directory of samples, and has no test split.
    encoding: for new data, that of the run. It tells a directory of frames from a directory of images.
    stored_encoding: for training data, that of the run that it continues. It orders the channels.
    training: for new data, how the run's data was read. Its columns apply to a table that has them.
    """
    training = training or Description()
    if labelled and encoding:  # Test data need not have the columns that select the training rows.
        training = training.model_copy(update={"where": layout.where})
        layout = layout.model_copy(update={"where": ()})
    listing = Listing(layout, labelled, encoding, training, description=Description(where=layout.where))
    diagnostics = listing.diagnostics
    samples = assign_groups(list_source_samples(data, listing), listing)
    if labelled and any(sample.cells for sample in samples):
        diagnostics.problems += find_spelling_conflicts(data, samples)
    if listing.is_training:
        if listing.description.label_column and not layout.labels:
            check_class_labels(data, samples, listing.description.label_column)
        if layout.exclude and EXCLUDED_REASON not in diagnostics.skipped.values():
            diagnostics.notes.append(f"--exclude matches nothing: {format_list(layout.exclude)}.")
    if not samples:
        reasons = format_list(dict.fromkeys(diagnostics.skipped.values()))
        remedy = " ".join([f"Skipped: {reasons}.", *diagnostics.notes]) if reasons else "Check the path."
        raise create_input_error(diagnostics.problems or [f"{data} contains no usable images. {remedy}"])
    samples, test_samples = separate_test_samples(samples, listing) if labelled else (samples, [])
    return create_manifest(data, samples, test_samples, listing, encoding or stored_encoding)


def create_manifest(
    data: Path, samples: list[Sample], test_samples: list[Sample], listing: Listing, encoding: Encoding | None
) -> Manifest:
    """Return the manifest of the samples, with their frames in the order and depth of `encoding`."""
    frame_kind = listing.layout.frames or ("lights" if find_majority([*map(is_numbered, samples)]) else None)
    matched, channel_names = match_channels(samples + test_samples, listing, encoding)
    matched = resample_series(matched, listing, encoding, len(samples))
    if frame_kind == "lights":
        channel_names = ()
    elif channel_names:
        listing.description.sources["channels"] = f"the names {format_list(channel_names, 20)}"
    diagnostics = listing.diagnostics
    diagnostics.skipped = {restore_paths(path): reason for path, reason in diagnostics.skipped.items()}
    if listing.is_training or samples[0].cells:
        diagnostics.notes.insert(0, f"Read {listing.description.format_text()}.")
    diagnostics.notes = list(dict.fromkeys(map(restore_paths, diagnostics.notes)))
    test = Manifest(data, matched[len(samples) :], Diagnostics(), frame_kind, True) if test_samples else None
    return Manifest(
        data,
        matched[: len(samples)],
        diagnostics,
        frame_kind,
        listing.labelled,
        test,
        channel_names,
        listing.description,
    )


def list_source_samples(data: Path, listing: Listing) -> list[Sample]:
    """Return the samples of `data`, before groups, splits and channels are resolved."""
    layout = listing.layout
    diagnostics = listing.diagnostics
    suffix = data.suffix.lower()
    if data.is_dir():
        return _list_tree_samples(data, listing, is_archive=False)
    if not data.exists():
        raise InputError(f"{data} does not exist. Pass a directory of class directories or a label table.")
    if suffix == ".zip":
        listing = replace(listing, layout=layout.model_copy(update={"images": None}))
        samples = _list_tree_samples(find_data_directory(extract_archive(data)), listing, is_archive=True)
        diagnostics.problems += [
            f"A table in {data} names {file}, which is outside the archive. Correct the row."
            for sample in samples
            for file in sample.files
            if sample.cells and not is_staged(file)
        ]
        return samples
    if suffix == ".npz":
        return list_npz_samples(data, listing)
    if suffix == ".parquet" and has_embedded_images(data, layout):
        if match := re.search(r"-of-0*([2-9]|[1-9]\d+)\b", data.stem):
            diagnostics.notes.append(f"{data} is one of {match[1]} shards. To read all, pass the directory.")
        return list_parquet_samples(data, listing)
    if suffix in (*TABLE_SUFFIXES, ".txt", ".xml"):
        samples = list_table_samples(read_label_table(data, listing), data.parent, listing)
        record_unlisted_files(samples, diagnostics)
        return samples
    if advice := get_conversion_advice(data.name):
        raise InputError(f"{data} has an unsupported format. {advice}")
    if is_image_file(data) and not listing.labelled:
        return complete_ome_sets([Sample(normalize_unicode(data.name), (data,))], diagnostics)
    raise InputError(
        f"{data} is neither a directory nor a label table (CSV, TSV, Excel, JSON Lines or Parquet), "
        "nor a .zip or .npz file. If it is another kind of archive, extract it."
    )


def _list_tree_samples(root: Path, listing: Listing, *, is_archive: bool) -> list[Sample]:
    layout = listing.layout
    files = list_image_files(root, listing.diagnostics, is_excluded=compile_exclusion(layout.exclude))
    files = skip_derived_images(files, layout, listing.diagnostics)
    has_table_options = layout.images or layout.path_column or layout.label_column or layout.where
    # Prediction classifies every image of a directory, unless the run's table was inside one too.
    reads_tables = (
        listing.labelled or is_archive or has_table_options or listing.training.has_inner_table or not files
    )
    if reads_tables and (samples := list_inner_table_samples(root, files, listing)) is not None:
        return samples
    if layout.where:
        raise InputError(f"--where needs a label table, and {root} has none. Use --exclude instead.")
    if has_table_options:
        listing.diagnostics.notes.append(f"{root} has no label table, so the table options have no effect.")
    return list_directory_samples(root, files, listing)


def create_input_error(problems: list[str]) -> InputError:
    """Return one InputError that lists the first `_MAX_PROBLEMS_SHOWN` of `problems`."""
    if len(problems) == 1:
        return InputError(problems[0])
    lines = [f"The data has {len(problems):,} problems:", *problems[:_MAX_PROBLEMS_SHOWN]]
    if len(problems) > _MAX_PROBLEMS_SHOWN:
        lines.append("… `ensemble-search check DATA --json` lists them all.")
    return InputError("\n  ".join(lines))
