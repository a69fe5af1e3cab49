"""Listing samples and their labels from a directory with one subdirectory per class."""

import filecmp
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from tasks.discovery.channel_files import CHANNEL_DIRECTORY_PATTERN, join_by_name, suggest_stack_pattern
from tasks.discovery.derived_images import find_mask_of_other_class
from tasks.discovery.frames import complete_ome_sets, get_frame_names, is_numbered, join_directories
from tasks.discovery.sample import Listing, Sample, group_samples, select_probes
from tasks.discovery.sources import assign_labels, capture_values
from tasks.formats.images import open_image
from tasks.formats.limits import MAX_FRAMES
from tasks.runtime.errors import InputError
from tasks.runtime.text import find_majority, format_count, format_list


def list_directory_samples(root: Path, files: list[Sample], listing: Listing) -> list[Sample]:
    """Return the samples that the `files` under `root` form, labelled by class directory or --labels."""
    layout = listing.layout
    files = list({file.id: file for file in complete_ome_sets(files, listing)}.values())
    samples = _label_files(_skip_nested_copies(files, listing), listing)
    if files and not samples and not layout.labels:
        raise InputError(
            f"{root} contains images, but no class directories. Create one subdirectory per class, pass "
            "a sheet instead of the directory, or capture the class in each path with --labels."
        )
    directories = group_samples(samples, lambda sample: sample.parent_id)
    directories = {name: frames for name, frames in directories.items() if _can_stack(frames[0], listing)}
    stacks = join_directories(directories, root)
    stacks = stacks if stacks and _are_stacks(stacks, [*directories.values()], listing) else []
    if listing.labelled and not layout.labels:
        _check_class_directories(samples, listing, has_stacks=bool(stacks))
    if layout.stack:
        return join_by_name(samples, layout.stack, listing)
    if stacks:
        # An unlabelled stack is not its own class.
        stacks = [s if layout.labels or s.levels[1:] else replace(s, label=None) for s in stacks]
        return [sample for sample in samples if sample.parent_id not in directories] + stacks
    if listing.is_training and (pattern := suggest_stack_pattern(samples)):
        listing.problems.append(
            f"The names in {root}, such as {samples[0].id}, suggest one file per channel. To join "
            f"them, pass --stack '{pattern}'. If each file is a sample, pass --stack '.+'."
        )
    return samples


def _label_files(files: list[Sample], listing: Listing) -> list[Sample]:
    """Return the files with their labels. Labelled data skips those outside its splits or classes."""
    has_splits = any(file.split for file in files)
    samples = []
    for file in files:
        if file.levels or not listing.labelled or (listing.layout.labels and (file.split or not has_splits)):
            samples.append(replace(file, label=file.levels[0]) if file.levels else file)
        else:
            listing.skip_samples([file], "unlabelled: outside the splits or the class directories")
    listing.description.sources |= {"files": "the directory", "labels": "the class directories"}
    return assign_labels(samples, listing)


def _can_stack(file: Sample, listing: Listing) -> bool:
    """Return whether the directory of `file` may be one sample. Without labels, even the root may."""
    if (subfolders := listing.layout.subfolders) == "images" or listing.layout.stack:
        return False
    is_inside_class = len(file.levels) > 1
    if pattern := listing.layout.labels:
        end = match.end(match.lastindex or 0) if (match := re.search(pattern, file.id)) else 0
        is_inside_class = subfolders == "frames" or 0 < end <= file.parent_id.rfind("/")
    if not subfolders and file.parent_id.lower().endswith("/images"):  # It lies next to CLASS/masks.
        is_inside_class = False
    return is_inside_class or (not listing.labelled and bool(subfolders or listing.encoding))


def format_labels_option(file: Sample, name: str) -> str:
    """Return the option that takes the class from the level of the directory `name` in the id of `file`."""
    return f"--labels '^{'[^/]+/' * file.id.split('/').index(name)}([^/]+)/'"


def _check_class_directories(samples: list[Sample], listing: Listing, *, has_stacks: bool) -> None:
    """Raise InputError if the top directories may not be the classes."""
    layout = listing.layout
    if listing.is_training and (mask := find_mask_of_other_class(samples)):
        raise InputError(
            f"The directory {mask.label} may hold the masks of other images. To omit it, pass --exclude "
            f"'{mask.label}'. If it is a class, pass {format_labels_option(mask, mask.label or '')}."
        )
    paths = {sample.levels: sample for sample in samples}
    top_names = sorted({parts[0] for parts in paths})
    # Names that recur in most directories of a level are as plausible as classes as the top ones are.
    for level in range(1, max(map(len, paths), default=0)):
        counts = Counter(path[-1] for path in {parts[: level + 1] for parts in paths if parts[level:]})
        names = sorted(name for name, count in counts.items() if count > 1)
        parts, example = next(item for item in paths.items() if item[0][level:])
        is_group = layout.groups and capture_values([example], "--groups", layout.groups)[0] == [parts[level]]
        if is_group or len(names) < 2 or 2 * sum(counts[name] for name in names) <= counts.total():
            continue
        if all(map(CHANNEL_DIRECTORY_PATTERN.fullmatch, names)) and not layout.subfolders:
            raise InputError(
                f"The names {format_list(names)} suggest one directory per channel. To join their files, "
                "pass a sheet with one column per channel. Otherwise, pass --subfolders frames or images."
            )
        # Counted from the end, a pattern also fits test data without the top directories.
        option = f"--labels '([^/]+){'/[^/]+' * (len(parts) - level)}$'"
        option = option if len(set(map(len, paths))) == 1 else format_labels_option(example, parts[level])
        message = (
            f"The top directories ({format_list(top_names)}) have the same subdirectories "
            f"({format_list(names)}), so they may be patients, folds or splits. If the classes are "
            f"{parts[level]} and so on, pass {option}. If they are {parts[0]} and so on, pass "
            f"{format_labels_option(example, parts[0])}. To test on a top directory, pass --test-split."
        )
        are_specimens = len(names) > len(top_names) and all(re.search(r"\d", name) for name in names)
        if not (has_stacks and (layout.subfolders or are_specimens or level > 1)):
            raise InputError(message)
        listing.notes.append(message)  # Stacks are often numbered within each class.


def _skip_nested_copies(files: list[Sample], listing: Listing) -> list[Sample]:
    """Return `files` without each directory that repeats the class directories next to it."""
    located = [file for file in files if file.levels]
    tops = group_samples(located, lambda f: (f.parent_id.removesuffix("/".join(f.levels)), f.levels[0]))
    repeats = {}  # A top directory → the others whose names occur inside it.
    for (prefix, top), nested in tops.items():
        repeats[prefix, top] = {n for f in nested for n in f.levels if n != top and (prefix, n) in tops}
    for (prefix, top), names in repeats.items():
        if sum(not repeats[prefix, name] for name in names) < 2:
            continue
        others = {file.id: file for file in files if not file.id.startswith(f"{prefix}{top}/")}
        if all(_is_copy(file, others, prefix) for file in tops[prefix, top]):
            listing.skip_samples(tops[prefix, top], f"{prefix}{top}/ is a copy of the data set")
            files = list(others.values())
        # Samples and classes may both be numbered.
        elif listing.labelled and not listing.layout.labels and not all(map(str.isdecimal, names)):
            raise InputError(
                f"{prefix}{top}/ contains the class directories {format_list(sorted(names))} again, but "
                f"other files. Omit it with --exclude '/{prefix}{top}', or pass that directory as the data."
            )
    return files


def _is_copy(file: Sample, others: dict[str, Sample], prefix: str) -> bool:
    """Return whether `file` has the content of one of `others` whose id, after `prefix`, ends its own."""
    originals = (others.get(prefix + file.id[match.end() :]) for match in re.finditer("/", file.id))
    return any(other and filecmp.cmp(other.files[0], file.files[0], shallow=False) for other in originals)


def _are_stacks(stacks: list[Sample], members: list[list[Sample]], listing: Listing) -> bool:
    """Return whether each of `stacks` holds the frames of one sample, rather than separate samples."""
    if listing.layout.subfolders:
        return True
    if encoding := listing.encoding:
        has_frames = find_majority([_is_single_frame(files[0]) for files in select_probes(members)])
        return encoding.kind != "image" and encoding.channels > 1 and has_frames is True
    file_counts = list(map(len, members))
    is_series = find_majority([stack.is_series for stack in stacks])
    if not is_series and (find_majority(file_counts) == 1 or min(file_counts) > MAX_FRAMES):
        return False
    if is_series or listing.layout.frames or find_majority([*map(get_frame_names, stacks)]) is not None:
        listing.has_inferred_frames = not (is_series or listing.layout.frames)
        listing.notes.append("Each subdirectory is a sample. For separate images, pass --subfolders images.")
        return True
    if find_majority(file_counts) or all(map(is_numbered, stacks)):
        listing.problems.append(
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
