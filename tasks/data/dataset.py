"""The decoded samples of a manifest, with their labels and encoding, for training and prediction."""

import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tasks.data.batch_decoding import concatenate_stacks, decode_again, decode_samples
from tasks.data.checks import (
    find_fold_column_problems,
    list_duplicate_notes,
    list_name_hints,
    list_rare_class_notes,
)
from tasks.data.color_mode import ColorMode, fit_color_mode
from tasks.data.decoding import decode_stack
from tasks.data.metadata import SampleMetadata
from tasks.data.resize import Shape
from tasks.data.sample_cache import SampleCache
from tasks.discovery.layout import Description, Layout
from tasks.discovery.sample import Sample
from tasks.discovery.scan import Manifest, create_input_error, list_samples
from tasks.discovery.sources import clear_placeholders
from tasks.formats.encoding import (
    Encoding,
    FrameKind,
    compute_frame_ranges,
    find_clipped_samples,
    fit_encoding,
)
from tasks.formats.limits import MAX_CLASSES
from tasks.formats.pixels import Pixels
from tasks.io.spool import Spool
from tasks.runtime.errors import InputError
from tasks.runtime.text import format_list, get_natural_sort_key

_THUMBNAIL_SHAPE = Shape(48, "squash")


@dataclass(frozen=True)
class Dataset:
    """Decoded samples. Every list except `classes` and `notes` has one entry per sample."""

    ids: list[str]
    labels: list[str | None]
    classes: list[str]  # in natural order
    groups: list[str] | None
    digests: list[str]  # of the decoded pixels, so equal for one image in two formats
    stacks: dict[Shape, Pixels]  # The shapes that were decoded in advance; see `read_stacks`.
    encoding: Encoding
    notes: list[str] = field(default_factory=list)
    folds: list[str] | None = None  # from the fold column of a sheet
    sizes: list[tuple[int, int]] = field(default_factory=list)  # width and height before resizing
    skipped: dict[str, str] = field(default_factory=dict)  # file, directory or row → reason
    color_modes: list[ColorMode | None] = field(default_factory=list)  # None for a blank sample
    patients: list[str | None] = field(default_factory=list)  # from DICOM headers
    thumbnails: Pixels | None = None  # (samples, frames, 48, 48), to find related samples
    samples: list[Sample] = field(default_factory=list)  # to decode further shapes
    description: Description | None = None

    def read_stacks(self, shape: Shape, rows: NDArray[np.int64] | None = None) -> Pixels:
        """Return (rows, frames, size, size), not yet scaled. A shape that is not in `stacks` is decoded."""
        if shape in self.stacks:
            return self.stacks[shape] if rows is None else self.stacks[shape][rows]
        if not self.samples:
            raise InputError(f"The files of {format_list(self.ids)} are needed. Run the search with them.")
        indices = range(len(self.ids)) if rows is None else rows.tolist()
        samples = [self.samples[index] for index in indices]
        digests = [self.digests[index] for index in indices]
        return decode_again(samples, digests, shape, self.encoding.channels)

    @cached_property
    def median_side(self) -> int:
        """Return the median of the samples' longer sides, in px."""
        return statistics.median_low(map(max, self.sizes))

    def list_groups(self) -> list[str | None]:
        """Return each sample's group, which is None if the data has none."""
        return [None] * len(self.ids) if self.groups is None else [*self.groups]

    @property
    def color_mode(self) -> ColorMode | None:
        """Return the mode that a run on this data expects of new images, or None if it accepts both."""
        return fit_color_mode(self.color_modes, self.labels) if self.color_modes else None


def load_dataset(
    manifest: Manifest,
    shapes: Collection[Shape],
    reference_encoding: Encoding | None = None,
    cache: SampleCache | None = None,
) -> Dataset:
    """Decode each file once and return the dataset, or raise one InputError that lists every problem.

    Training data is sorted by pixel digest, so that no result depends on file names. Data that is loaded
    with a run's `reference_encoding` keeps its order.
    """
    dataset, problems = load_valid_samples(manifest, shapes, reference_encoding, cache)
    if problems or dataset is None:
        raise create_input_error(problems)
    return dataset


def load_valid_samples(
    manifest: Manifest,
    shapes: Collection[Shape],
    reference_encoding: Encoding | None = None,
    cache: SampleCache | None = None,
) -> tuple[Dataset | None, list[str]]:
    """Return the dataset of valid samples (None if there are none) and the problems that stop a run."""
    is_training = manifest.is_labelled and reference_encoding is None
    if is_training and (problem := _find_class_count_problem(manifest)):
        return None, [problem, *manifest.diagnostics.problems]
    has_labels = any(sample.label for sample in manifest.samples)  # Thumbnails only serve scores.
    decoded_shapes = list(dict.fromkeys([*shapes, _THUMBNAIL_SHAPE] if has_labels else shapes))
    with Spool() as spool:
        valid_samples, problems = decode_samples(manifest, decoded_shapes, reference_encoding, spool, cache)
        if not valid_samples:
            return None, problems
        if reference_encoding is None:
            valid_samples.sort(
                key=lambda entry: (entry.metadata.digest, entry.sample.label or "", entry.sample.id)
            )
        samples, sample_metadata, handles = zip(*valid_samples, strict=True)
        frame_count, bits, is_single_image = sample_metadata[0].format
        handles_by_shape = zip(decoded_shapes, zip(*handles, strict=True), strict=True)
        stacks = {
            shape: concatenate_stacks(spool, shape_handles, frame_count)
            for shape, shape_handles in handles_by_shape
        }
    digests = [metadata.digest for metadata in sample_metadata]

    ranges = [metadata.ranges for metadata in sample_metadata if metadata.ranges is not None]
    encoding = reference_encoding or fit_encoding(
        frame_count, bits, _get_frame_kind(manifest, is_single_image), ranges
    ).model_copy(update={"channel_names": manifest.channel_names})
    notes = manifest.diagnostics.notes + _list_pixel_notes(
        samples, sample_metadata, find_clipped_samples(encoding, ranges)
    )
    if is_training:
        notes += (
            list_rare_class_notes(samples, digests)
            + list_duplicate_notes(samples, digests)
            + list_name_hints(samples)
        )
        problems += find_fold_column_problems(samples, digests)

    labels = [sample.label for sample in samples]
    return Dataset(
        ids=[sample.id for sample in samples],
        labels=labels,
        classes=sorted(set(filter(None, labels)), key=get_natural_sort_key),
        groups=_get_complete_column([sample.group for sample in samples]),
        digests=digests,
        stacks={shape: stacks[shape] for shape in shapes},
        encoding=encoding,
        notes=notes,
        folds=_get_complete_column([sample.fold for sample in samples]),
        sizes=[metadata.size for metadata in sample_metadata],
        skipped=manifest.diagnostics.skipped,
        color_modes=[metadata.color_mode for metadata in sample_metadata],
        patients=clear_placeholders([metadata.patient for metadata in sample_metadata], labels),
        thumbnails=stacks.get(_THUMBNAIL_SHAPE),
        description=manifest.description,
        samples=list(samples),
    ), problems


def _find_class_count_problem(manifest: Manifest) -> str | None:
    classes = {sample.label for sample in manifest.samples}
    if len(classes) == 1:
        return (
            f"{manifest.data_path} has only one class, {classes.pop()!r}; at least two are needed. "
            "Pass the directory whose subdirectories are the classes, or a sheet with all classes, or "
            "capture the class in each path with --labels."
        )
    if len(classes) > MAX_CLASSES:
        return (
            f"{manifest.data_path} has {len(classes):,} classes; the limit is {MAX_CLASSES:,}. Merge classes."
        )
    return None


def _get_frame_kind(manifest: Manifest, is_single_image: bool) -> FrameKind:
    return manifest.frame_kind or ("image" if is_single_image else "channels")


def _list_pixel_notes(
    samples: Sequence[Sample], sample_metadata: Sequence[SampleMetadata], clipped_indices: list[int]
) -> list[str]:
    indices_by_description = {
        "Blank images (all pixels are equal)": [
            index for index, metadata in enumerate(sample_metadata) if not metadata.color_mode
        ],
        "Colour frames were converted to grey": [
            index for index, metadata in enumerate(sample_metadata) if metadata.has_discarded_color
        ],
        "Far outside the value range of the training data, and clipped to it": clipped_indices,
    }
    return [
        f"{description}: {format_list(samples[index].id for index in indices)}."
        for description, indices in indices_by_description.items()
        if indices
    ]


def _get_complete_column(values: list[str | None]) -> list[str] | None:
    return None if None in values else list(filter(None, values))


def read_stack(path: Path) -> tuple[Pixels, Encoding]:
    """Return one file or directory of frames at full size, and an encoding fitted to it.

    The stack has shape (frames, height, width).
    """
    manifest = list_samples(path, Layout(subfolders="frames"), labelled=False)
    if manifest.diagnostics.problems:
        raise create_input_error(manifest.diagnostics.problems)
    if len(manifest.samples) > 1:
        raise InputError(
            f"{path} contains {len(manifest.samples):,} samples. Pass one file or one directory of frames."
        )
    pixels, is_single_image, *_ = decode_stack(manifest.samples[0].files)
    if is_single_image and len(pixels) == 1:
        pixels = pixels.repeat(3, axis=0)
    return pixels, fit_encoding(
        len(pixels),
        8 * pixels.itemsize,
        _get_frame_kind(manifest, is_single_image),
        [compute_frame_ranges(pixels)],
    )
