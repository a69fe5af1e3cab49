"""Listing samples and their labels from a directory with one subdirectory per class."""

import filecmp
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tasks.discovery.channel_files import are_channel_directories, suggest_stack_pattern
from tasks.discovery.frames import get_frame_names, is_numbered
from tasks.discovery.multi_file import (
    complete_ome_sets,
    get_parent_id,
    group_by_directory,
    join_by_name,
    join_directories,
)
from tasks.discovery.sample import Listing, Sample
from tasks.discovery.splits import Location, get_split_kind, locate_directories
from tasks.formats.images import open_image
from tasks.formats.limits import MAX_FRAMES
from tasks.runtime.errors import InputError
from tasks.runtime.text import compile_pattern, find_majority, format_count, format_list, get_first_capture


def list_directory_samples(root: Path, files: list[Sample], listing: Listing) -> list[Sample]:
    """Return the samples that the `files` under `root` form, labelled by class directory or --labels."""
    layout = listing.layout
    diagnostics = listing.diagnostics
    files = list({file.id: file for file in complete_ome_sets(files, diagnostics)}.values())
    pattern = compile_pattern("--labels", layout.labels) if layout.labels else None
    labels = {get_first_capture(pattern.search(file.id)) for file in files} if pattern else set()
    locations = locate_directories(dict.fromkeys(map(get_parent_id, files)), layout.test_split, labels)
    files = _skip_nested_copies(files, locations, listing)
    samples, stack_ids = _label_files(files, locations, pattern, listing)
    if files and not samples and not pattern:
        raise InputError(
            f"{root} contains images, but no class directories. Create one subdirectory per class, pass "
            "a label table instead of the directory, or capture the class in each path with --labels."
        )
    listing.description.sources |= {
        "files": "the directory",
        "labels": f"the pattern '{layout.labels}'" if pattern else "the class directories",
    }
    if splits := {sample.split: None for sample in samples if sample.split}:
        listing.description.sources["splits"] = f"the directories {format_list(splits, 6)}"

    directories = {name: frames for name, frames in group_by_directory(samples).items() if name in stack_ids}
    stacks = []
    if layout.stack:
        samples = join_by_name(samples, layout.stack, diagnostics)
    elif directories and layout.subfolders != "images":
        stacks = join_directories(directories, root)
        stacks = stacks if _are_stacks(stacks, directories, listing) else []
    if listing.labelled and not pattern:
        _check_class_directories(samples, locations, listing, has_stacks=bool(stacks))
    if stacks:
        for index, name in enumerate(directories):
            if not pattern and len(locations[name].parts) < 2:  # An unlabelled stack is not its own class.
                stacks[index] = replace(stacks[index], label=None)
        return [sample for sample in samples if get_parent_id(sample) not in directories] + stacks
    if listing.is_training and not layout.stack and (stack_pattern := suggest_stack_pattern(samples)):
        diagnostics.problems.append(
            f"The names in {root}, such as {samples[0].id}, suggest one file per channel. To join "
            f"them, pass --stack '{stack_pattern}'. If each file is a sample, pass --stack '.+'."
        )
    return samples


def _label_files(
    files: list[Sample], locations: dict[str, Location], pattern: re.Pattern[str] | None, listing: Listing
) -> tuple[list[Sample], set[str]]:
    """Return the files with their labels and splits, and the directories that could be stacks."""
    subfolders = listing.layout.subfolders
    has_splits = any(location.split for location in locations.values())
    samples = []
    stack_ids = set()
    for file in files:
        directory = get_parent_id(file)
        split, parts = locations[directory]
        label = parts[0] if parts else None
        source = None
        is_inside_class = len(parts) > 1
        if pattern:
            label = get_first_capture(match := pattern.search(file.id))
            start, end = match.span(match.lastindex or 0) if match else (0, 0)
            source = f"//{file.id[:start]}".split("/")[-2] or None  # The patient in PATIENT/CLASS.
            is_inside_class = subfolders == "frames" or 0 < end <= directory.rfind("/")
        if listing.labelled and has_splits and not split:
            listing.diagnostics.skipped[str(file.display_path)] = "outside the train and test directories"
        elif listing.labelled and not label and pattern:
            listing.diagnostics.problems.append(
                f"--labels '{pattern.pattern}' does not match {file.id}. Change it, or pass --exclude."
            )
        elif listing.labelled and not label:
            listing.diagnostics.skipped[str(file.display_path)] = "unlabelled: not in a class directory"
        else:
            samples.append(Sample(file.id, file.files, label, source, split=split))
            # CLASS/images lies next to CLASS/masks. In unlabelled data, even the root can be a stack.
            if (is_inside_class and (subfolders or not directory.lower().endswith("/images"))) or (
                not listing.labelled and (subfolders or listing.encoding)
            ):
                stack_ids.add(directory)
    return samples, stack_ids


def _check_class_directories(
    samples: list[Sample], locations: dict[str, Location], listing: Listing, *, has_stacks: bool
) -> None:
    """Raise InputError if the top directories may not be the classes."""
    directories = {name: locations[name] for name in map(get_parent_id, samples)}
    classes = defaultdict(set)
    for split, parts in directories.values():
        classes[get_split_kind(split or "")].add(parts[0])
    if classes["train"] and classes["validation"] and classes["train"].isdisjoint(classes["validation"]):
        raise InputError(
            f"The validation split has other classes ({format_list(sorted(classes['validation']))}) than the "
            "training split. Rename them, or omit the split with --exclude."
        )
    pairs = {(parts[0], parts[1]) for _, parts in directories.values() if len(parts) > 1}
    top_names = sorted({name for name, _ in pairs})
    counts = Counter(name for _, name in pairs)
    shared_names = sorted(name for name, count in counts.items() if count > 1)
    if len(shared_names) < 2 or 2 * sum(counts[name] for name in shared_names) <= len(pairs):
        return
    example = next(sample for sample in samples if locations[get_parent_id(sample)].parts[1:])
    top, inner, *_ = parts = locations[get_parent_id(example)].parts
    groups = listing.layout.groups
    if groups and get_first_capture(compile_pattern("--groups", groups).search(example.id)) == inner:
        return

    def format_option(level: int) -> str:
        components = example.id.split("/")
        index = len(components) - 1 - len(parts) + level if components[0] != top or level else 0
        if level and len({len(location.parts) for location in directories.values()}) == 1:
            # Counted from the end, the pattern also fits test data without the top directories.
            return f"--labels '([^/]+){'/[^/]+' * (len(components) - 1 - index)}$'"
        return f"--labels '^{'[^/]+/' * index}([^/]+)/'"

    message = (
        f"The top directories ({format_list(top_names)}) have the same "
        f"subdirectories ({format_list(shared_names)}), so they may be patients, folds or splits. If the "
        f"classes are {inner} and so on, pass {format_option(1)}. If they are {top} and so on, pass "
        f"{format_option(0)}."
    )
    is_numbered_series = len(shared_names) > len(top_names) and all(re.search(r"\d", n) for n in shared_names)
    if has_stacks and (listing.layout.subfolders or is_numbered_series):
        listing.diagnostics.notes.append(message)  # The specimens are numbered within each class.
    else:
        raise InputError(message)


def _skip_nested_copies(
    files: list[Sample], locations: dict[str, Location], listing: Listing
) -> list[Sample]:
    """Return `files` without each directory that repeats the class directories next to it."""
    top_names = {(split, parts[0]) for split, parts in locations.values() if parts}
    nested_names: dict[tuple[str, str], set[str]] = defaultdict(set)
    for directory, (split, parts) in locations.items():
        if names := {name for name in parts[1:] if (split, name) in top_names and name != parts[0]}:
            nested_names[directory.removesuffix("/".join(parts)), parts[0]] |= names
    for (prefix, top), names in nested_names.items():
        if sum((prefix, name) not in nested_names for name in names) < 2:
            continue
        nested = [file for file in files if file.id.startswith(f"{prefix}{top}/")]
        others = [file for file in files if not file.id.startswith(f"{prefix}{top}/")]
        if _are_copies(nested, others, prefix):
            reason = f"{prefix}{top}/ is a copy of the data set"
            listing.diagnostics.skipped |= {str(file.display_path): reason for file in nested}
            files = others
        # Samples and classes may both be numbered.
        elif listing.labelled and not listing.layout.labels and not all(map(str.isdecimal, names)):
            raise InputError(
                f"{prefix}{top}/ contains the class directories {format_list(sorted(names))} again, so it "
                "may be a copy of the data set, but its files differ. Omit it with "
                f"--exclude '/{prefix}{top}', or pass that directory as the data."
            )
    return files


def _are_copies(nested: Sequence[Sample], others: Sequence[Sample], prefix: str) -> bool:
    """Return whether each of `nested` has the content of another sample, whose path ends its own."""
    originals = {sample.id.removeprefix(prefix): sample.files[0] for sample in others}

    def is_copy(sample: Sample) -> bool:
        parts = sample.id.split("/")
        candidates = (originals.get("/".join(parts[start:])) for start in range(1, len(parts) - 1))
        return any(path and filecmp.cmp(path, sample.files[0], shallow=False) for path in candidates)

    return all(map(is_copy, nested))


def _are_stacks(stacks: list[Sample], directories: dict[str, list[Sample]], listing: Listing) -> bool:
    """Return whether each directory contains the frames of one sample, rather than separate samples."""
    diagnostics = listing.diagnostics
    if listing.layout.subfolders:
        return True
    if encoding := listing.encoding:
        has_frames = find_majority([_is_single_frame(files[0]) for files in [*directories.values()][:9]])
        return encoding.kind != "image" and encoding.channels > 1 and has_frames is True
    if are_channel_directories(directories):
        raise InputError(
            f"The directories {format_list(directories)} suggest one directory per channel. To join their "
            "files, pass a label table with one column of paths per channel. Otherwise, pass "
            "--subfolders frames or --subfolders images."
        )
    file_counts = [len(files) for files in directories.values()]
    is_series = find_majority([stack.is_series for stack in stacks])
    if not is_series and (find_majority(file_counts) == 1 or min(file_counts) > MAX_FRAMES):
        return False
    common_names = find_majority([get_frame_names(stack) for stack in stacks])
    if is_series or listing.layout.frames or common_names:
        diagnostics.has_inferred_frames = not listing.layout.frames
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
