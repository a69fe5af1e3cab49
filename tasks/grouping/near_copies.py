"""Finding images that are copies of each other up to compression, size, exposure, orientation or a crop.

Invariant features propose pairs, and the aligned pixels decide. No absolute limit on their difference
would do, since unrelated spots, rods or discs agree better than two copies of a photograph. Such shapes also
agree with their own mirror images, so a copy must match far better than the mirror image does.
"""

import numpy as np
from numpy.typing import NDArray

from tasks.data.dataset import Dataset
from tasks.data.folds import Indices, encode_values, merge_partitions
from tasks.data.resize import resize_frames
from tasks.grouping.alignment import (
    Floats,
    align_images,
    extract_detail,
    guess_transforms,
    project_rings,
    warp_images,
)
from tasks.grouping.proposals import embed_images, propose_pairs

type Descriptors = NDArray[np.void]

_SIZE = 48
DESCRIPTOR_TYPE = np.dtype([("sides", "<f4", 2), ("pixels", "u1", (_SIZE, _SIZE))])
_MAX_ASPECT_RATIO = 1.2  # A longer image is also compared squashed, as a resized copy may be.
_ATTEMPT_COUNT = 2  # A set stops growing when this many of its best proposals fail.
# A residual is 1 − the correlation of aligned detail, and an image's asymmetry is that of its mirror image.
_MAX_COARSE_RESIDUAL = 0.2
_COARSE_ACCEPTED_RATIO = 0.3  # Of the residual to the asymmetry.
_COARSE_REJECTED_RATIO = 0.6
_FINE_ACCEPTED_RATIO = 0.45
_MARGIN = 0.005  # For the error of interpolation.
_MAX_DISTORTION = 0.25  # Of the logarithm of the scale, and of the shift in half sides.


def compute_descriptors(dataset: Dataset) -> Descriptors:
    """Return each sample's size and its mean frame at full contrast. They are blank in unlabelled data."""
    descriptors = np.zeros(len(dataset.ids), DESCRIPTOR_TYPE)
    for row, stack in enumerate(() if dataset.thumbnails is None else dataset.thumbnails):
        image = stack.mean(axis=0, dtype=np.float32)
        image = image if len(image) == _SIZE else resize_frames(image[None], _SIZE, _SIZE)[0]
        descriptors[row] = dataset.sizes[row], np.rint((image - image.min()) * (255 / (np.ptp(image) or 1)))
    return descriptors


def find_near_copies(descriptors: Descriptors, labels: Indices, queries: Indices | None = None) -> Indices:
    """Return a set index for each sample. Near copies share one, also through other copies.

    Only the sets of the rows `queries` are searched, if it is given.
    """
    sets = np.arange(len(descriptors))
    if np.count_nonzero(descriptors["pixels"].any(axis=(1, 2))) < 2:
        return sets
    views = _Views(descriptors)
    vectors = embed_images(views.details)
    is_active = np.isin(sets, sets if queries is None else queries)
    while len(active_views := np.flatnonzero(is_active[views.owners])):
        sizes = np.bincount(sets)[sets]
        pairs = propose_pairs(vectors, views.rings, active_views, sets[views.owners])
        for _ in range(_ATTEMPT_COUNT):
            # Each set that has not grown in this round tries its best remaining pair.
            first, second = views.owners[pairs.T]
            [open_rows] = np.nonzero(
                (np.bincount(sets)[sets] == sizes)[first] & (sets[first] != sets[second])
            )
            best_rows = open_rows[np.unique(sets[first[open_rows]], return_index=True)[1]]
            links = views.owners[views.select_copies(np.unique(np.sort(pairs[best_rows]), axis=0))]
            pairs = np.delete(pairs, best_rows, axis=0)
            link_indices = [*range(-len(sets), 0), *np.tile(np.arange(len(links)), 2).tolist()]
            sets = merge_partitions([*sets.tolist(), *sets[links.T].ravel().tolist()], link_indices)[
                : len(sets)
            ]
        is_active = np.bincount(sets)[sets] > sizes
    return _split_class_sized_sets(sets, labels)


def _split_class_sized_sets(copy_sets: Indices, labels: Indices) -> Indices:
    """Return consecutive set indices, without the sets that hold most of a class.

    Such a set describes a uniform class, which no model could learn if it were in one fold.
    """
    (set_indices, set_labels), counts = np.unique([copy_sets, labels], axis=1, return_counts=True)
    is_split = np.isin(copy_sets, set_indices[2 * counts > np.bincount(labels)[set_labels]])
    return encode_values(np.where(is_split, -1 - np.arange(len(labels)), copy_sets).tolist())


class _Views:
    """The central square of each image that is not blank, followed by the squashed long images."""

    def __init__(self, descriptors: Descriptors) -> None:
        self._pixels = descriptors["pixels"]
        [rows] = np.nonzero(self._pixels.any(axis=(1, 2)))
        scales = descriptors["sides"][rows].min(axis=1, keepdims=True) / descriptors["sides"][rows]
        self.owners = np.concatenate([rows, rows[scales.min(axis=1) * _MAX_ASPECT_RATIO < 1]])
        self._crops = np.tile(np.eye(2, 3, dtype=np.float32), (len(self.owners), 1, 1))
        self._crops[: len(rows)] *= scales[..., None]
        self._reflections = np.empty_like(self._crops)
        self._asymmetry = np.full(len(self.owners), np.nan)  # The residual of the mirror image, once needed.
        halve = np.eye(_SIZE // 2, dtype=np.float32).repeat(2, axis=0) / 2
        details = [
            extract_detail(halve.T @ self._render(views) @ halve, (0.8, 2.5, 2.5), 1)
            for views in _split_chunks(np.arange(len(self.owners)), 64)
        ]
        self.rings, self._centers = map(np.concatenate, zip(*map(project_rings, details), strict=True))
        self.details = np.concatenate(details)

    def select_copies(self, pairs: Indices) -> Indices:
        """Return the pairs of views that are copies. Fine detail decides where coarse detail does not."""
        transforms, residuals = self._align_coarsely(pairs)
        distortions = np.hstack([np.log(np.linalg.svdvals(transforms[..., :2]) + 1e-9), transforms[..., 2]])
        is_close = (abs(distortions).max(axis=1) < _MAX_DISTORTION) & (residuals < _MAX_COARSE_RESIDUAL)
        views = np.intersect1d(pairs[is_close], np.flatnonzero(np.isnan(self._asymmetry)))
        self._reflections[views], self._asymmetry[views] = self._align_coarsely(np.c_[views, views])
        asymmetry = self._asymmetry[pairs].min(axis=1)
        is_copy = is_close & (residuals + _compute_penalty(transforms) < _COARSE_ACCEPTED_RATIO * asymmetry)
        is_close &= residuals < _COARSE_REJECTED_RATIO * asymmetry + 2 * _MARGIN
        for rows in _split_chunks(np.flatnonzero(is_close & ~is_copy), 16):
            views = pairs[rows].T.ravel()
            details = extract_detail(self._render(views), (0.8, 1.25, 1.5), 0.02)
            fitted, residuals = align_images(details[: len(rows)], details[len(rows) :], transforms[rows], 2)
            asymmetry = align_images(details, details, self._reflections[views], 1)[1].reshape(2, -1).min(0)
            is_copy[rows] = residuals + _compute_penalty(fitted) < _FINE_ACCEPTED_RATIO * asymmetry
        return np.asarray(pairs[is_copy])

    def _align_coarsely(self, pairs: Indices) -> tuple[Floats, Floats]:
        transforms = np.empty((len(pairs), 2, 3), np.float32)
        residuals = np.empty(len(pairs), np.float32)
        for rows in _split_chunks(np.arange(len(pairs)), 64):
            first, second = self.details[pairs[rows].T]
            guesses = guess_transforms(self.rings, self._centers, pairs[rows])
            transforms[rows], residuals[rows] = align_images(first, second, guesses, 4)
        return transforms, residuals

    def _render(self, views: Indices) -> Floats:
        return warp_images(self._pixels[self.owners[views]].astype(np.float32), self._crops[views])


def _compute_penalty(transforms: Floats) -> Floats:
    """Return what is added to a residual. It grows with stretching, which makes unrelated outlines agree."""
    return np.asarray(np.maximum(np.log(np.linalg.cond(transforms[..., :2])) - _MARGIN, _MARGIN))


def _split_chunks(values: Indices, size: int) -> list[Indices]:
    """Return chunks of `values`, whose images then stay in the CPU's cache."""
    return [values[start : start + size] for start in range(0, len(values), size)]
