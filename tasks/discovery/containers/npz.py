"""Listing the samples of a .npz file with arrays of images and labels, as MedMNIST and Keras write them."""

import re
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.typing import NDArray

from tasks.discovery.containers.archive import extract_archive
from tasks.discovery.containers.staging import check_expansion
from tasks.discovery.sample import EXCLUDED_REASON, Listing, Sample
from tasks.discovery.splits import get_split_kind
from tasks.io.tables import format_cell
from tasks.runtime.errors import InputError
from tasks.runtime.text import format_list

_ROLES = dict.fromkeys(("images", "image", "imgs", "img", "x", "data"), "images")
_ROLES |= dict.fromkeys(("labels", "label", "y", "targets", "target"), "labels")


def list_npz_samples(path: Path, listing: Listing) -> list[Sample]:
    """Return one sample per image, with an id such as train_images/7."""
    directory = extract_archive(path)
    array_paths = sorted(directory.glob("*.npy"))
    arrays: dict[tuple[str, str], Path] = {}  # Keyed by role and split, which may be empty.
    for array_path in array_paths:
        words = re.findall("[a-z]+", array_path.stem.lower())
        roles = [_ROLES[word] for word in words if word in _ROLES]
        split = get_split_kind("/".join(words)) or ""
        if not roles or len(words) != len(roles) + bool(split):
            listing.skipped[str(array_path)] = "not an array of images or labels"
        elif (other_path := arrays.setdefault((max(roles), split), array_path)) != array_path:
            raise InputError(f"{path} has both {other_path.stem} and {array_path.stem}. Keep one of them.")
    splits = [split for split in ("", "train", "validation", "test") if ("images", split) in arrays]
    if not splits or (listing.labelled and any(("labels", split) not in arrays for split in splits)):
        raise InputError(
            f"{path} has the arrays {format_list((file.stem for file in array_paths), 10) or '(none)'}. "
            "Expected images and labels, or train_images and train_labels, and likewise for val and test."
        )
    listing.description.sources |= dict.fromkeys(("files", "labels"), "the arrays")

    samples: list[Sample] = []
    for split in splits:
        images_path = arrays["images", split]
        images = _map_array(images_path)
        if images.ndim not in (3, 4) or 0 in images.shape[1:] or images.dtype.kind not in "buif":
            raise InputError(
                f"{images_path} has the shape {images.shape} and the type {images.dtype}. Expected numbers: "
                "(samples, height, width), (samples, height, width, 3) or (samples, frames, height, width)."
            )
        check_expansion(path, directory, len(samples) + len(images), images.nbytes)
        labels = _read_labels(arrays.get(("labels", split)), len(images), labelled=listing.labelled)
        (directory / images_path.stem).mkdir(exist_ok=True)
        for index, image in enumerate(images):
            sample_id = f"{images_path.stem}/{index}"
            if listing.layout.is_excluded(sample_id):
                listing.skipped[f"{path}/{sample_id}"] = EXCLUDED_REASON
            else:
                np.save(file := directory / f"{sample_id}.npy", image)
                samples.append(Sample(sample_id, (file,), labels[index] or None, split=split or "train"))
    return samples


def _map_array(path: Path) -> NDArray[np.generic]:
    try:
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except ValueError, OverflowError, SyntaxError, TokenError:
        raise InputError(f"{path} is damaged or holds Python objects. Save numbers or strings.") from None


def _read_labels(path: Path | None, sample_count: int, *, labelled: bool) -> list[str]:
    values = _map_array(path) if path else np.full(sample_count, "")
    if values.ndim not in (1, 2) or len(values) != sample_count or 0 in values.shape[1:]:
        raise InputError(f"{path} has the shape {values.shape}. Expected {sample_count:,} labels.")
    if values.ndim == 2 and values.shape[1] > 1:
        is_binary = values.dtype.kind in "buif" and np.isin(values, (0, 1)).all()
        is_one_hot = is_binary and (np.count_nonzero(values, axis=1) == 1).all()
        if labelled and not is_one_hot:
            raise InputError(f"{path} is not one-hot, so samples have several labels or none. Save one each.")
        values = values.argmax(1) if is_one_hot else np.full(sample_count, "")
    labels = [format_cell(value) for value in values.ravel().tolist()]
    if labelled and "" in labels:
        raise InputError(f"{path} has no label at index {labels.index('')}. Remove or label that sample.")
    return labels
