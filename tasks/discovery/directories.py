"""Listing samples and their labels from a directory with one subdirectory per class."""

from pathlib import Path

from tasks.discovery.channel_files import are_channel_directories, suggest_stack_pattern
from tasks.discovery.derived_images import skip_derived_images
from tasks.discovery.layout import Layout
from tasks.discovery.multi_file import (
    complete_ome_sets,
    get_frame_names,
    group_by_directory,
    is_numbered,
    join_by_name,
    join_directory,
)
from tasks.discovery.sample import Diagnostics, Sample
from tasks.discovery.splits import find_split_directories, skip_nested_copies
from tasks.formats.encoding import Encoding
from tasks.formats.images import open_image
from tasks.formats.limits import MAX_FRAMES
from tasks.formats.registry import TIFF_SUFFIXES
from tasks.runtime.errors import InputError
from tasks.runtime.text import find_majority, format_count, format_list, normalize_unicode


def list_directory_samples(
    root: Path,
    files: list[Sample],
    layout: Layout,
    diagnostics: Diagnostics,
    *,
    labelled: bool,
    encoding: Encoding | None,
) -> list[Sample]:
    """Return the samples that the `files` under `root` form, each labelled with its class directory."""
    if layout.subfolders != "frames" and "mask" not in (layout.stack or "").lower():
        files = skip_derived_images(files, diagnostics)
    directory_ids = dict.fromkeys([file.id.rpartition("/")[0] for file in files])
    splits = find_split_directories(directory_ids, labelled=labelled)
    for prefix in [f"{name}/" for name in splits] or [""]:
        files = skip_nested_copies(files, directory_ids, prefix, diagnostics, labelled=labelled)
    # The number of directory levels from the root to a class, for each top-level directory that is a split.
    class_depths = {name.partition("/")[0]: _get_depth(name) + 1 for name in splits}
    default_depth = 2 if splits else 1
    splits = {name.partition("/")[0]: split for name, split in splits.items()}

    if any(file.id.lower().endswith(TIFF_SUFFIXES) for file in files):
        files = complete_ome_sets(files, diagnostics)
    samples = list({file.id: file for file in files}.values())
    if layout.stack:
        samples = join_by_name(samples, layout.stack, diagnostics)
    if splits and labelled:
        samples = _filter_by_split(samples, splits, diagnostics)

    if not layout.stack:
        # In unlabelled data, any directory can be a stack, including the root.
        is_layout_known = layout.subfolders is not None or encoding is not None
        stack_ids = set()
        for name in directory_ids:
            depth = _get_depth(name) - class_depths.get(name.partition("/")[0], default_depth)
            if depth == 1 and not layout.subfolders and name.lower().endswith("/images"):
                continue  # CLASS/images, next to CLASS/masks
            if depth > 0 or (is_layout_known and not labelled):
                stack_ids.add(name)
        directories = {
            name: frames
            for name, frames in group_by_directory(samples if stack_ids else []).items()
            if name in stack_ids
        }
        if directories and _are_frame_directories(directories, layout, encoding, diagnostics):
            stacks = [
                join_directory(name or normalize_unicode(root.resolve().name), files)
                for name, files in directories.items()
            ]
            samples = [
                sample for sample in samples if sample.id.rpartition("/")[0] not in directories
            ] + stacks

    labelled_samples = []
    for sample in samples:
        parts = sample.id.split("/")
        class_depth = class_depths.get(parts[0], default_depth)
        label = parts[class_depth - 1] if len(parts) > class_depth else None
        if labelled and label is None:
            diagnostics.skipped[str(sample.display_path)] = "not in a class directory"
        else:
            is_test = splits.get(parts[0]) == "test"
            labelled_samples.append(
                Sample(sample.id, sample.files, label, is_test=is_test, is_directory=sample.is_directory)
            )
    if samples and not labelled_samples:
        raise InputError(
            f"{root} contains images, but no class directories. Create one subdirectory per class, "
            "or pass a label table instead of the directory."
        )
    if labelled and not (encoding or layout.stack) and (pattern := suggest_stack_pattern(labelled_samples)):
        diagnostics.problems.append(
            f"The names in {root}, such as {labelled_samples[0].id}, suggest one file per channel. To join "
            f"them, pass --stack '{pattern}'. If each file is a sample, pass --stack '.+'."
        )
    return labelled_samples


def _get_depth(directory: str) -> int:
    return directory.count("/") + 1 if directory else 0


def _filter_by_split(samples: list[Sample], splits: dict[str, str], diagnostics: Diagnostics) -> list[Sample]:
    """Return the samples inside the split directories, and record the others as skipped."""
    diagnostics.notes += [
        f"{name}/ is used for training too: cross-validation replaces the validation set."
        for name, split in splits.items()
        if split == "validation"
    ]
    for sample in samples:
        if sample.id.partition("/")[0] not in splits:
            diagnostics.skipped[str(sample.display_path)] = "outside the train and test directories"
    return [sample for sample in samples if sample.id.partition("/")[0] in splits]


def _are_frame_directories(
    directories: dict[str, list[Sample]], layout: Layout, encoding: Encoding | None, diagnostics: Diagnostics
) -> bool:
    """Return whether each directory contains the frames of one sample, rather than separate samples."""
    if layout.subfolders:
        return layout.subfolders == "frames"
    if encoding:
        first_samples = [files[0] for files in directories.values()][:9]
        return (
            encoding.kind != "image"
            and encoding.channels > 1
            and find_majority(list(map(_is_single_frame, first_samples))) is True
        )

    if are_channel_directories(directories):
        diagnostics.problems.append(
            f"The directories {format_list(directories)} suggest one directory per channel. To join their "
            "files, pass a label table with one column of paths per channel. Otherwise, pass "
            "--subfolders frames or --subfolders images."
        )
        return False
    file_counts = [len(files) for files in directories.values()]
    if find_majority(file_counts) == 1 or min(file_counts) > MAX_FRAMES:
        return False
    stacks = [join_directory(name, files) for name, files in directories.items()]
    majority_frame_names = find_majority([get_frame_names(stack.files) for stack in stacks])
    if majority_frame_names or layout.frames:
        diagnostics.has_inferred_frames = not layout.frames
        diagnostics.notes.append(
            "Each subdirectory is one sample. If it contains separate images, pass --subfolders images."
        )
        return True
    if find_majority(file_counts) or all(map(is_numbered, stacks)):
        diagnostics.problems.append(
            f"{stacks[0].display_path} contains {format_count(file_counts[0], 'file')}, which may be one "
            "sample's frames or separate images. Pass --subfolders frames or --subfolders images."
        )
    return False


def _is_single_frame(sample: Sample) -> bool:
    try:
        with open_image(sample.files[0]) as image:
            return len(sample.files) == image.frame_count == 1
    except InputError:  # Reported when the file is decoded.
        return True
