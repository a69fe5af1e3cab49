"""Skipping masks and thumbnails. A name selects the candidates, and their pixels must confirm it."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from string import digits

import numpy as np

from tasks.discovery.multi_file import strip_identifier
from tasks.discovery.sample import Diagnostics, Sample
from tasks.formats.images import open_image
from tasks.runtime.errors import InputError
from tasks.runtime.parallel import map_in_processes
from tasks.runtime.text import format_list

_MASK_WORDS = "masks?|segmentations?|segs?|gt|ground[-_ ]?truth|labels?|annotations?"
_THUMBNAIL_WORDS = "thumbnails?|thumbs?"
# Substrings of the words above, which are much faster to search for than the patterns.
_KEYWORDS = ("mask", "seg", "gt", "truth", "label", "annotation", "thumb")
_IMAGE_WORDS = "images?|imgs?|raw"
_TOKEN_PATTERN = re.compile(r"\d+|[^\W\d_]+|/")
_SUFFIX_PATTERN = re.compile(r"(?:\.ome|\.nii)?\.\w+$")
_PROBE_COUNT = 9
_MAX_MASK_LEVELS = 16


def skip_derived_images(samples: list[Sample], diagnostics: Diagnostics) -> list[Sample]:
    """Return `samples` without the masks and thumbnails of other samples, which are recorded as skipped."""
    reasons: dict[str, str] = {}
    text = "\n".join([sample.id for sample in samples]).lower()
    if any(keyword in text for keyword in _KEYWORDS):
        for noun, words, confirm in (
            ("mask", _MASK_WORDS, lambda path, _: _is_mask(path)),
            ("thumbnail", _THUMBNAIL_WORDS, _is_smaller),
        ):
            derived_ids = _find_by_name(samples, noun, words, confirm, diagnostics)
            reasons |= dict.fromkeys(derived_ids, f"a {noun} of another image")
    if samples and text.count(text[-4:]) < len(samples):  # There are several suffixes.
        reasons |= dict.fromkeys(_find_masks_by_stem(samples), "a mask of another image")
    if not reasons:
        return samples
    diagnostics.skipped |= {
        str(sample.display_path): reasons[sample.id] for sample in samples if sample.id in reasons
    }
    return [sample for sample in samples if sample.id not in reasons]


def _find_by_name(
    samples: Sequence[Sample],
    noun: str,
    words: str,
    confirm: Callable[[Path, Path], bool],
    diagnostics: Diagnostics,
) -> list[str]:
    """Return the ids that equal another id, except for one of `words` in the name or as a directory."""
    pattern = _compile_words(words)
    role_pattern = _compile_words(f"{words}|{_IMAGE_WORDS}")

    def get_key(stem: str) -> tuple[str, ...]:
        return tuple(_TOKEN_PATTERN.findall(role_pattern.sub(" ", stem)))

    originals: dict[tuple[str, ...], Path] = {}
    candidates: dict[str, list[tuple[Sample, str]]] = defaultdict(list)  # Keyed by the word.
    for sample in samples:
        stem = strip_identifier(_SUFFIX_PATTERN.sub("", sample.id.lower()))
        if match := pattern.search(stem):
            candidates[match[0]].append((sample, stem))
        else:
            originals[get_key(stem)] = sample.files[0]
    derived_ids = []
    for entries in candidates.values():
        pairs = [
            (sample, original)
            for sample, stem in entries
            # An image can have several masks: scan_mask and scan_mask_1.
            if (original := originals.get(get_key(stem)) or originals.get(get_key(stem.rstrip(digits))))
        ]
        if 2 * len(pairs) <= len(entries):
            continue
        probes = pairs[:: max(1, len(pairs) // _PROBE_COUNT)]
        if 2 * sum(confirm(sample.files[0], original) for sample, original in probes) > len(probes):
            derived_ids += [sample.id for sample, _ in entries]
        else:
            diagnostics.notes.append(
                f"Named like {noun}s, but used because their pixels are not those of {noun}s: "
                f"{format_list(sample.id for sample, _ in pairs)}. To omit them, pass --exclude."
            )
    return derived_ids


def _compile_words(words: str) -> re.Pattern[str]:
    """Return a pattern for one of `words` as a whole directory name, or inside a file name."""
    return re.compile(rf"(?<![^/])(?:{words})/|(?:{words})(?![a-z])(?!.*/)")


def _find_masks_by_stem(samples: Sequence[Sample]) -> list[str]:
    """Return the ids of the masks that differ from their image only in the suffix."""
    samples_by_stem = defaultdict(list)
    for sample in samples:
        samples_by_stem[sample.id.rpartition(".")[0]].append(sample)
    groups = [group for group in samples_by_stem.values() if len(group) > 1]
    paths = [sample.files[0] for group in groups for sample in group]
    is_mask = dict(zip(paths, map_in_processes(_is_mask, paths), strict=True))
    return [
        sample.id
        for group in groups
        if not all(is_mask[sample.files[0]] for sample in group)
        for sample in group
        if is_mask[sample.files[0]]
    ]


def _is_mask(path: Path) -> bool:
    """Return whether the image consists of constant regions, or is binary except for JPEG artifacts."""
    try:
        with open_image(path) as image:
            pixels = image.decode()  # (frames, colors, height, width)
    except InputError:  # Reported when the dataset is loaded.
        return False
    values = pixels[len(pixels) // 2].max(0).astype(np.float32)
    if path.suffix.lower() in (".jpg", ".jpeg"):
        return bool(((values < 16) | (values > 239)).mean() > 0.97)
    level_count = len(np.unique(values))
    if level_count <= 2 or min(values.shape) < 2:
        return level_count <= 2
    is_constant = (values[1:, 1:] == values[:-1, 1:]) & (values[1:, 1:] == values[1:, :-1])
    if level_count <= _MAX_MASK_LEVELS:
        return bool(is_constant.mean() > 0.5)
    # An instance mask has many levels. Unlike in a photo on black, its foreground is constant too.
    return bool(is_constant.mean() > 0.9 and 2 * is_constant[values[1:, 1:] != 0].sum() > (values != 0).sum())


def _is_smaller(path: Path, original_path: Path) -> bool:
    try:
        with open_image(path) as image, open_image(original_path) as original:
            return image.width < original.width
    except InputError:  # Reported when the dataset is loaded.
        return False
