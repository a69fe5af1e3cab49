"""Listing the samples of a directory or a label table, without decoding pixels."""

import statistics
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from tasks.discovery.containers.archive import extract_archive, find_data_path
from tasks.discovery.containers.npz import list_npz_samples
from tasks.discovery.containers.parquet import has_embedded_images, list_parquet_samples
from tasks.discovery.containers.staging import is_staged, restore_paths
from tasks.discovery.directories import list_directory_samples
from tasks.discovery.exclusion import EXCLUDED_REASON, compile_exclusion
from tasks.discovery.label_tables.labels import check_class_labels
from tasks.discovery.label_tables.rows import list_table_samples
from tasks.discovery.layout import Layout
from tasks.discovery.multi_file import complete_ome_sets, find_frame_name_problems, is_numbered
from tasks.discovery.sample import Diagnostics, Sample
from tasks.discovery.walk import get_conversion_advice, is_image_file, list_image_files
from tasks.formats.encoding import Encoding
from tasks.formats.images import open_image
from tasks.io.tables import TABLE_SUFFIXES
from tasks.runtime.errors import InputError
from tasks.runtime.parallel import map_in_processes
from tasks.runtime.text import (
    compile_pattern,
    find_majority,
    format_count,
    format_list,
    get_first_capture,
    normalize_unicode,
)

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

    def iter_chunks(self, size: int) -> Iterator[Manifest]:
        """Yield manifests of at most `size` samples, in order. Only the first has the diagnostics."""
        for start in range(0, len(self.samples), size):
            diagnostics = Diagnostics() if start else self.diagnostics
            yield replace(
                self, samples=self.samples[start : start + size], diagnostics=diagnostics, test=None
            )


def list_samples(
    data: Path, layout: Layout, *, labelled: bool = True, encoding: Encoding | None = None
) -> Manifest:
    """Return the manifest of a directory of class directories, a label table or a container.

    If `labelled` is False, `data` may also be one sample or a directory of samples, and the test split is
    not separated. A run's `encoding` distinguishes a directory of frames from a directory of images.
    The samples of a container must be listed and decoded inside one `stage_containers` block.
    """
    diagnostics = Diagnostics()
    source = data
    if data.suffix.lower() == ".zip" and data.is_file():
        source = find_data_path(extract_archive(data), layout)
        layout = layout.model_copy(update={"images": None})  # An archive contains its images.
    samples = _list_source_samples(source, layout, diagnostics, labelled=labelled, encoding=encoding)
    if source != data and source.is_file():
        diagnostics.problems += [
            f"{source} names {file}, which is outside the archive. Correct the row."
            for sample in samples
            for file in sample.files
            if not is_staged(file)
        ]
    if labelled and not encoding:
        if not source.is_dir():
            check_class_labels(source, [sample.label for sample in samples if sample.label])
        if layout.exclude and EXCLUDED_REASON not in diagnostics.skipped.values():
            diagnostics.notes.append(f"--exclude matches nothing: {format_list(layout.exclude)}.")
    diagnostics.skipped = {restore_paths(path): reason for path, reason in diagnostics.skipped.items()}
    diagnostics.notes = list(map(restore_paths, diagnostics.notes))

    if layout.groups and labelled and not any(sample.group for sample in samples):
        samples = _assign_groups(samples, layout.groups, diagnostics)
    diagnostics.problems += find_frame_name_problems(samples)
    test_samples = []
    if labelled and (train_samples := [sample for sample in samples if not sample.is_test]):
        test_samples = [sample for sample in samples if sample.is_test]
        samples = train_samples
    if not samples:
        raise create_input_error(
            diagnostics.problems or [f"{data} contains no usable images. Check the path."]
        )

    frame_kind = layout.frames or ("lights" if find_majority(list(map(is_numbered, samples))) else None)
    test_manifest = (
        Manifest(data, test_samples, Diagnostics(), frame_kind, labelled) if test_samples else None
    )
    return Manifest(data, samples, diagnostics, frame_kind, labelled, test_manifest)


def _list_source_samples(
    data: Path, layout: Layout, diagnostics: Diagnostics, *, labelled: bool, encoding: Encoding | None
) -> list[Sample]:
    is_excluded = compile_exclusion(layout.exclude)
    suffix = data.suffix.lower()
    if data.is_dir():
        files = list_image_files(data, diagnostics, is_excluded=is_excluded)
        if files or not (shards := _list_shards(data, layout)):
            if layout.images or layout.path_column or layout.label_column:
                diagnostics.notes.append(f"{data} is a directory, so the label table options have no effect.")
            return list_directory_samples(
                data, files, layout, diagnostics, labelled=labelled, encoding=encoding
            )
        diagnostics.problems.clear()  # The walk reported the shards as files that are not images.
        diagnostics.skipped = {
            path: reason for path, reason in diagnostics.skipped.items() if reason == EXCLUDED_REASON
        }
        samples = list_parquet_samples(shards, data, layout, diagnostics, labelled=labelled)
    elif not data.exists():
        raise InputError(f"{data} does not exist. Pass a directory of class directories or a label table.")
    elif suffix == ".npz":
        samples = list_npz_samples(data, diagnostics, labelled=labelled)
    elif suffix == ".parquet" and has_embedded_images(data, layout):
        samples = list_parquet_samples([data], data.parent, layout, diagnostics, labelled=labelled)
    elif suffix in (*TABLE_SUFFIXES, ".txt"):
        return list_table_samples(data, layout, diagnostics, labelled=labelled)
    elif advice := get_conversion_advice(data.name):
        raise InputError(f"{data} has an unsupported format. {advice}")
    elif is_image_file(data) and not labelled:
        return complete_ome_sets([Sample(normalize_unicode(data.name), (data,))], diagnostics)
    else:
        raise InputError(
            f"{data} is neither a directory nor a label table (CSV, TSV, Excel or Parquet), "
            "nor a .zip or .npz file. If it is another kind of archive, extract it."
        )
    excluded_ids = {sample.id: None for sample in samples if is_excluded and is_excluded(sample.id)}
    diagnostics.skipped |= {f"{data}/{sample_id}": EXCLUDED_REASON for sample_id in excluded_ids}
    return [sample for sample in samples if sample.id not in excluded_ids]


def _list_shards(root: Path, layout: Layout) -> list[Path]:
    """Return the Parquet files with embedded images under `root`."""
    is_excluded = compile_exclusion([".*", *layout.exclude])
    return [
        path
        for path in sorted(root.rglob("*.parquet"))
        if not (is_excluded and is_excluded(path.relative_to(root).as_posix()))
        and has_embedded_images(path, layout)
    ]


def _assign_groups(samples: list[Sample], groups: str, diagnostics: Diagnostics) -> list[Sample]:
    pattern = compile_pattern("--groups", groups)
    grouped_samples = [
        replace(sample, group=get_first_capture(pattern.search(sample.id))) for sample in samples
    ]
    if unmatched_ids := [sample.id for sample in grouped_samples if sample.group is None]:
        diagnostics.problems.append(
            f"--groups '{groups}' is not a column of a label table and does not match "
            f"{format_count(len(unmatched_ids), 'id')}: {format_list(unmatched_ids)}. "
            "Every sample needs a group."
        )
    return grouped_samples


def create_input_error(problems: list[str]) -> InputError:
    """Return one InputError that lists the first `_MAX_PROBLEMS_SHOWN` of `problems`."""
    if len(problems) == 1:
        return InputError(problems[0])
    lines = [f"The data has {len(problems):,} problems:", *problems[:_MAX_PROBLEMS_SHOWN]]
    if len(problems) > _MAX_PROBLEMS_SHOWN:
        lines.append("… `ensemble-search check DATA --json` lists them all.")
    return InputError("\n  ".join(lines))


def compute_median_side(manifest: Manifest) -> int:
    """Return the median of the samples' longer sides, in px.

    All samples are measured, so that the result does not depend on file names.
    """
    sides = map_in_processes(_read_longer_side, [sample.files for sample in manifest.samples])
    return statistics.median_low([side for side in sides if side] or [1])


def _read_longer_side(files: tuple[Path, ...]) -> int:
    """Return the longest side among `files`, to which bands are resampled, or 0 if none is readable."""
    side = 0
    for path in files:
        # An unreadable file is reported during decoding, with all other problems.
        with suppress(InputError), open_image(path) as image:
            side = max(side, image.height, image.width)
    return side
