"""Skipping masks and thumbnails: files that pair up with other files by name, and whose pixels confirm it."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import compress
from pathlib import Path

from tasks.discovery.frames import WORD_PATTERN, strip_identifier
from tasks.discovery.sample import Listing, Sample, group_samples, select_probes
from tasks.formats.derived import is_mask, is_smaller
from tasks.runtime.parallel import map_in_processes
from tasks.runtime.text import format_list

_MASK_WORDS = "masks?|segmentations?|segs?|gt|ground[-_ ]?truth|labels?|annotations?"
_ROLE_WORDS = f"{_MASK_WORDS}|thumbnails?|thumbs?|images?|imgs?|raw"
MASK_PATTERN = re.compile(rf"(?:{_MASK_WORDS})(?![a-z])")
# A whole directory name, or a part of a file name.
_ROLE_PATTERN = re.compile(rf"(?<![^/])(?:{_ROLE_WORDS})/|(?:{_ROLE_WORDS})(?![a-z])(?!.*/)")
_SUFFIX_PATTERN = re.compile(r"(?:\.ome|\.nii)?\.\w+$|$")
_MAX_ROLE_COUNT = 16  # Of one image. The limit keeps the pairing linear.


def skip_derived_images(files: list[Sample], listing: Listing) -> list[Sample]:
    """Return `files` without the masks and thumbnails of other files, which are recorded as skipped."""
    layout = listing.layout
    if layout.subfolders == "frames" or "mask" in (layout.stack or "").lower():
        return files
    derived_ids = set()
    for role, pairs in _assign_roles(files).items():
        paired = [(file, others) for file, others in pairs if others]
        is_named_mask = bool(MASK_PATTERN.search(role.rpartition(".")[0]))
        is_named = is_named_mask or "thumb" in role
        # With --stack, an unknown word names a channel, which may be as sparse as a mask.
        if not paired or (2 * len(paired) <= len(pairs) if is_named else layout.stack and role[0] != "."):
            continue
        noun = "thumbnail" if is_named and not is_named_mask else "mask"
        probes = select_probes(paired)
        confirmed_count = sum(
            any(is_smaller(file.files[0], path) for path in others)
            if noun == "thumbnail"
            else is_mask(file.files[0]) and (is_named or not all(map(is_mask, others)))
            for file, others in probes
        )
        if 2 * confirmed_count <= len(probes):
            if is_named:
                listing.notes.append(
                    f"Named like {noun}s, but used because their pixels are not those of {noun}s: "
                    f"{format_list(file.id for file, _ in paired)}. To omit them, pass --exclude."
                )
            continue
        derived = [file for file, _ in (pairs if is_named else paired)]
        if not is_named:  # Without the evidence of a name, the pixels of each file decide.
            derived = list(compress(derived, map_in_processes(is_mask, [file.files[0] for file in derived])))
        listing.skip_samples(derived, f"a {noun} of another image")
        derived_ids |= {file.id for file in derived}
    return [file for file in files if file.id not in derived_ids]


def find_mask_of_other_class(samples: list[Sample]) -> Sample | None:
    """Return a sample of a class whose files look like masks, and are named like photos of other classes."""
    names = {s.id: _ROLE_PATTERN.sub("", s.files[0].stem.lower()).strip("-_ ") for s in samples}
    namesakes = group_samples(samples, lambda sample: names[sample.id])

    def is_paired_mask(sample: Sample) -> bool:
        others = [other.files[0] for other in namesakes[names[sample.id]] if other.label != sample.label]
        return bool(others) and is_mask(sample.files[0]) and not all(map(is_mask, select_probes(others)))

    classes = group_samples(samples, lambda sample: sample.label).values()
    return next((members[0] for members in classes if all(map(is_paired_mask, select_probes(members)))), None)


def _assign_roles(files: Sequence[Sample]) -> dict[str, list[tuple[Sample, list[Path]]]]:
    """Return the files of each role, each with the files of other roles whose names are otherwise equal.

    A role consists of the suffix and the recurring words of a name: "roi.png" for a/12_roi.png.
    """
    names = []
    for file in files:
        stem, *_ = _SUFFIX_PATTERN.split(file.id.lower(), maxsplit=1)
        text = strip_identifier(stem)
        directory, _, name = _ROLE_PATTERN.sub("", text).rpartition("/")
        words = WORD_PATTERN.findall(name)
        names.append((directory, words, _ROLE_PATTERN.findall(text), file.id[len(stem) :]))
    counts = Counter(word for _, words, _, _ in names for word in words if not word.isdecimal())
    recurring = {word for word, count in counts.items() if count > max(2, len(files) / 20)}
    files_by_key: dict[tuple[str, ...], list[tuple[str, Sample]]] = defaultdict(list)
    for file, (directory, words, role_words, suffix) in zip(files, names, strict=True):
        role = " ".join([*role_words, *filter(recurring.__contains__, words)]) + suffix
        files_by_key[directory, *(word for word in words if word not in recurring)].append((role, file))
    roles: dict[str, list[tuple[Sample, list[Path]]]] = defaultdict(list)
    for key, members in files_by_key.items():
        # An image can have several masks: 12_roi_1 and 12_roi_2 pair up with 12.
        candidates = (files_by_key.get(key[:-1], []) if len(key) > 2 else []) + members
        paths = {role: file.files[0] for role, file in candidates[:_MAX_ROLE_COUNT]}
        for role, file in members:
            roles[role].append((file, [path for other, path in paths.items() if other != role]))
    return roles
