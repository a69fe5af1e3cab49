"""Listing the samples of a directory, a sheet or a container, without decoding pixels."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from tasks.discovery.containers.archive import extract_archive, find_data_directory
from tasks.discovery.containers.npz import list_npz_samples
from tasks.discovery.containers.staging import check_staged_files, restore_paths
from tasks.discovery.derived_images import skip_derived_images
from tasks.discovery.directories import list_directory_samples
from tasks.discovery.frames import complete_ome_sets, is_numbered, match_channels, resample_series
from tasks.discovery.layout import Description, Layout
from tasks.discovery.sample import EXCLUDED_REASON, Diagnostics, Listing, Sample
from tasks.discovery.sheet_search import list_inner_sheet_samples, list_outer_sheet_samples
from tasks.discovery.sheets.labels import check_labels
from tasks.discovery.sources import assign_groups
from tasks.discovery.splits import locate_files, separate_test_samples
from tasks.discovery.walk import NOT_IMAGE_REASON, is_image_file, list_image_files
from tasks.formats.encoding import Encoding
from tasks.formats.registry import find_unsupported_format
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
            chunk = replace(self, samples=self.samples[start : start + size], test=None)
            yield replace(chunk, diagnostics=Diagnostics()) if start else chunk


def list_samples(
    data: Path,
    layout: Layout,
    *,
    labelled: bool = True,
    encoding: Encoding | None = None,
    stored_encoding: Encoding | None = None,
    training: Description | None = None,
) -> Manifest:
    """Return the manifest of a directory of class directories, a sheet or a container.

    The samples of a container must be listed and decoded inside one `stage_containers` block.

    labelled: if False, `data` may also be one sample or a directory of samples, and has no test split.
    encoding: for new data, that of the run. It tells a directory of frames from a directory of images.
    stored_encoding: for training data, that of the run that it continues. It orders the channels.
    training: for new data, how the run's data was read. Its columns apply to a sheet that has them.
    """
    training = training or Description()
    if labelled and encoding:  # Test data need not have the columns that select the training rows.
        training = training.model_copy(update={"where": layout.where})
        layout = layout.model_copy(update={"where": ()})
    listing = Listing(layout, labelled, encoding, stored_encoding, training, Description(where=layout.where))
    if not (samples := list_source_samples(data, listing)):
        raise create_input_error(listing.problems or [_describe_empty_data(data, listing)])
    samples = assign_groups(samples, listing)
    if labelled and samples[0].cells:
        check_labels(data, samples, listing)
    if listing.is_training and layout.exclude and EXCLUDED_REASON not in listing.skipped.values():
        listing.notes.append(f"--exclude matches nothing: {format_list(layout.exclude)}.")
    return create_manifest(data, samples, listing)


def _describe_empty_data(data: Path, listing: Listing) -> str:
    skipped = listing.skipped.items()
    counts = Counter(Path(path).suffix if reason == NOT_IMAGE_REASON else reason for path, reason in skipped)
    reasons = format_list((f"{reason or 'no suffix'} ({count:,})" for reason, count in counts.items()), 6)
    advice = sorted({entry.remedy for entry in map(find_unsupported_format, listing.skipped) if entry})
    remedy = " ".join(advice + listing.notes) or "Check the path, or convert images to TIFF or PNG."
    return f"{data} contains no usable images. Skipped: {reasons or 'nothing'}. {remedy}"


def create_manifest(data: Path, samples: list[Sample], listing: Listing) -> Manifest:
    """Return the manifest of the samples, with their frames in the order and depth of the run."""
    samples, test_samples = separate_test_samples(samples, listing) if listing.labelled else (samples, [])
    frame_kind = listing.layout.frames or ("lights" if find_majority([*map(is_numbered, samples)]) else None)
    matched, names = match_channels(samples + test_samples, listing)
    matched = resample_series(matched, listing, len(samples))
    if names := () if frame_kind == "lights" else names:
        listing.description.sources["channels"] = f"the names {format_list(names, 20)}"
    listing.skipped = {restore_paths(path): reason for path, reason in listing.skipped.items()}
    listing.notes = list(dict.fromkeys(map(restore_paths, listing.notes)))
    test = Manifest(data, matched[len(samples) :], Diagnostics(), frame_kind, True) if test_samples else None
    samples = matched[: len(samples)]
    return Manifest(data, samples, listing, frame_kind, listing.labelled, test, names, listing.description)


def list_source_samples(data: Path, listing: Listing) -> list[Sample]:
    """Return the samples of `data`, before groups, splits and channels are resolved."""
    suffix = data.suffix.lower()
    if data.is_dir():
        return _list_tree_samples(data, listing, is_archive=False)
    if not data.exists():
        raise InputError(f"{data} does not exist. Pass a directory of class directories or a sheet.")
    if suffix == ".zip":
        listing.layout = listing.layout.model_copy(update={"images": None})
        samples = _list_tree_samples(find_data_directory(extract_archive(data)), listing, is_archive=True)
        check_staged_files(data, (file for sample in samples if sample.cells for file in sample.files))
        return samples
    if suffix == ".npz":
        return list_npz_samples(data, listing)
    if suffix in (*TABLE_SUFFIXES, ".txt", ".xml"):
        return list_outer_sheet_samples(data, listing)
    if file_format := find_unsupported_format(data.name):
        raise InputError(f"{data} has an unsupported format. {file_format.advice}")
    if is_image_file(data) and not listing.labelled:
        return complete_ome_sets([Sample(normalize_unicode(data.name), (data,))], listing)
    raise InputError(
        f"{data} is neither a directory nor a sheet (CSV, TSV, Excel, JSON Lines or Parquet), "
        "nor a .zip or .npz file. If it is another kind of archive, extract it."
    )


def _list_tree_samples(root: Path, listing: Listing, *, is_archive: bool) -> list[Sample]:
    layout = listing.layout
    files = locate_files(skip_derived_images(list_image_files(root, listing), listing), layout)
    has_sheet_options = layout.images or layout.path_column or layout.label_column or layout.where
    # Prediction classifies every image of a directory, unless the run's sheet was inside one too.
    has_sheet = is_archive or has_sheet_options or listing.training.has_inner_sheet or not files
    samples = list_inner_sheet_samples(root, files, listing) if listing.labelled or has_sheet else None
    if samples is not None:
        return samples
    if layout.where:
        raise InputError(f"--where needs a sheet, and {root} has none. Use --exclude instead.")
    if has_sheet_options:
        listing.notes.append(f"{root} has no sheet, so the options for sheets have no effect.")
    return list_directory_samples(root, files, listing)


def create_input_error(problems: list[str]) -> InputError:
    """Return one InputError that lists the first `_MAX_PROBLEMS_SHOWN` of `problems`."""
    if len(problems) == 1:
        return InputError(problems[0])
    lines = [f"The data has {len(problems):,} problems:", *problems[:_MAX_PROBLEMS_SHOWN]]
    if len(problems) > _MAX_PROBLEMS_SHOWN:
        lines.append("… `ensemble-search check DATA --json` lists them all.")
    return InputError("\n  ".join(lines))
