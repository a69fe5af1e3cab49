"""Finding images that are copies of each other up to compression, size, exposure, orientation or a crop.

Invariant features propose pairs, and the aligned pixels decide. A copy shares the texture and the noise of
its original, where another object of the same kind shares only the shape. Spots, rods and discs without any
texture also agree with their mirror images, so a copy must match far better than its mirror image does.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from tasks.data.dataset import Dataset
from tasks.data.folds import Indices, encode_values
from tasks.data.resize import resize_frames
from tasks.grouping.alignment import (
    Floats,
    align_images,
    compare_textures,
    extract_detail,
    measure_local_mismatch,
    warp_images,
)
from tasks.grouping.proposals import guess_transforms, project_rings, propose_neighbors

type Descriptors = NDArray[np.void]

_SIZE = 48
DESCRIPTOR_TYPE = np.dtype([("sides", "<f4", 2), ("pixels", "u1", (_SIZE, _SIZE))])
_MAX_ASPECT_RATIO = 1.2  # A longer image is also compared squashed, as a resized copy may be.
_EXTRA_PAIR_COUNT = 20_000  # Limits the failed pairs beyond one for each query, and so the time.
_MAX_COARSE_RESIDUAL = 0.4
_MAX_RESIDUAL_RATIO = 0.45  # To the residual of the mirror image.
_STRETCH_PENALTY = 1.5  # Added to that ratio, since stretching makes unrelated outlines agree.
_MAX_DISTORTION = 0.25  # Of the logarithm of the scale, and of the shift in half sides.
_MAX_LOCAL_MISMATCH = 0.16
_MIN_UNIFORM_COUNT = 4  # Fewer samples of a rare class are more likely copies than a uniform class.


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

    Only the copies of the rows `queries` are searched, if it is given. A pair can then be proposed from one
    side alone, so more of a query's neighbors may fail before its search ends. Its images must also agree in
    every region: different objects on one background may share a fold, but each deserves a score.
    """
    sets = np.arange(len(descriptors))
    is_query = np.isin(sets, sets if queries is None else queries) & descriptors["pixels"].any(axis=(1, 2))
    if not is_query.any():
        return sets
    views = _Views(descriptors)
    [query_views] = np.nonzero(is_query[views.owners])
    neighbors = propose_neighbors(views.details, views.rings, query_views)
    is_untested = np.ones(neighbors.shape, bool)
    max_retry_count = min(2 if queries is None else 8, 1 + _EXTRA_PAIR_COUNT // len(query_views))
    retry_counts = np.full(len(query_views), max_retry_count)
    max_mismatch = np.inf if queries is None else _MAX_LOCAL_MISMATCH
    links = np.empty((0, 2), int)
    while True:
        is_untested &= sets[views.owners[neighbors]] != sets[views.owners[query_views], None]
        [rows] = np.nonzero(is_untested.any(axis=1) & (retry_counts > 0))
        if not len(rows):
            return _split_class_sized_sets(sets, labels)
        columns = is_untested[rows].argmax(axis=1)
        is_untested[rows, columns] = False
        pairs = np.c_[query_views[rows], neighbors[rows, columns]]
        pairs, inverse = np.unique(np.sort(pairs), axis=0, return_inverse=True)
        chunks = np.array_split(pairs, 1 + len(pairs) // 24)  # Their images stay in the CPU's cache.
        is_copy = np.concatenate([views.verify_pairs(chunk, max_mismatch) for chunk in chunks])
        retry_counts[rows] -= ~is_copy[inverse]
        links = np.r_[links, views.owners[pairs[is_copy]]]
        graph = coo_array((np.ones(len(links)), (links[:, 0], links[:, 1])), (len(sets), len(sets)))
        sets = connected_components(graph)[1].astype(np.int64)


def _split_class_sized_sets(copy_sets: Indices, labels: Indices) -> Indices:
    """Return consecutive set indices, without the sets that hold most of a class.

    Such a set describes a uniform class, which no model could learn if it were in one fold.
    """
    (set_indices, set_labels), counts = np.unique([copy_sets, labels], axis=1, return_counts=True)
    is_uniform = (2 * counts > np.bincount(labels)[set_labels]) & (counts >= _MIN_UNIFORM_COUNT)
    is_split = np.isin(copy_sets, set_indices[is_uniform])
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
        halve = np.eye(_SIZE // 2, dtype=np.float32).repeat(2, axis=0) / 2
        chunks = np.array_split(np.arange(len(self.owners)), 1 + len(self.owners) // 256)
        details = [extract_detail(halve.T @ self._render(views) @ halve) for views in chunks]
        self.rings, self._centers = map(np.concatenate, zip(*map(project_rings, details), strict=True))
        self.details = np.concatenate(details)

    def verify_pairs(self, pairs: Indices, max_mismatch: float) -> NDArray[np.bool]:
        """Return whether each pair of views is a copy, either rotated or reflected."""
        first, second = self.details[pairs.repeat(2, axis=0).T]
        guesses = guess_transforms(self.rings, self._centers, pairs).swapaxes(0, 1).reshape(2, -1, 2, 3)
        fits, errors = zip(*(align_images(first, second, guess) for guess in guesses), strict=True)
        transforms = np.where((errors[0] < errors[1])[:, None, None], *fits)
        # Most pairs fail at half the size, which is cheaper. The factor converts to grey levels.
        residuals = compare_textures(30 * first, 30 * second, transforms).reshape(-1, 2)
        is_copy: NDArray[np.bool] = residuals.min(axis=1) < _MAX_COARSE_RESIDUAL
        if is_copy.any():
            first, second = map(self._render, pairs[is_copy].repeat(2, axis=0).T)
            is_copy[is_copy] = _verify_images(first, second, transforms[is_copy.repeat(2)], max_mismatch)
        return is_copy

    def _render(self, views: Indices) -> Floats:
        return warp_images(self._pixels[self.owners[views]].astype(np.float32), self._crops[views])


def _verify_images(
    first: Floats, second: Floats, transforms: Floats, max_mismatch: float
) -> NDArray[np.bool]:
    """Return whether each pair is a copy. It has two consecutive rows: a rotation and a reflection."""
    transforms, _ = align_images(extract_detail(first), extract_detail(second), transforms)
    residuals = compare_textures(first, second, transforms).reshape(-1, 2)
    log_scales = np.log(np.linalg.svdvals(transforms[..., :2]) + 1e-9)
    ratios = np.ravel(residuals / residuals[:, ::-1]) + _STRETCH_PENALTY * np.ptp(log_scales, axis=1)
    distortions = abs(np.c_[log_scales, transforms[..., 2]]).max(axis=1)
    is_copy = (ratios < _MAX_RESIDUAL_RATIO) & (distortions < _MAX_DISTORTION)
    is_copy &= measure_local_mismatch(first, second, transforms) < max_mismatch
    return np.asarray(is_copy.reshape(-1, 2).any(axis=1))
