"""Proposing the pairs of images that may be copies, and the transforms that may align them."""

import numpy as np
from scipy.linalg import eigh

from tasks.data.folds import Indices
from tasks.grouping.alignment import Complexes, Floats, get_points, warp_images

_DIMENSION_COUNT = 64
_CROP_COUNT = 600
_NEIGHBOR_COUNT = 32
_HARMONICS = np.arange(8)
_ANGLES = np.linspace(0, 2 * np.pi, 48, endpoint=False, dtype=np.float32)
_WAVES = np.exp(-1j * np.outer(_ANGLES, _HARMONICS)).astype(np.complex64).view(np.float32)


def project_rings(images: Floats) -> tuple[Complexes, Complexes]:
    """Return the angular Fourier coefficients of 5 rings, (images, 2, harmonics, 5), and their 2 centers.

    One center is the image's, which suits a texture. The other follows the strongest detail in a crop.
    """
    points = get_points(images.shape[1])
    weights = np.square(images**2).reshape(len(images), -1)
    centers = weights @ points / (weights.sum(axis=1) + 1e-9)
    shifted = warp_images(images, _create_transforms(np.ones_like(centers), 1, centers))
    profiles = -50 * (abs(points[:, None]) - np.linspace(0.1, 0.75, 5)) ** 2
    basis = np.exp(profiles[:, None] - 1j * np.outer(np.angle(points), _HARMONICS)[..., None])
    basis = (basis / np.linalg.norm(basis, axis=0)).astype(np.complex64).reshape(len(points), -1)
    rings = np.stack([images, shifted], 1).reshape(-1, len(points)) @ basis.view(np.float32)
    rings /= np.linalg.norm(rings, axis=1, keepdims=True) + 1e-9
    return rings.view(np.complex64).reshape(len(images), 2, len(_HARMONICS), -1), np.c_[0 * centers, centers]


def propose_neighbors(details: Floats, rings: Complexes, queries: Indices) -> Indices:
    """Return the rows that are most similar to each query, in this order: (queries, neighbors)."""
    from sklearn.neighbors import NearestNeighbors  # It takes a second to import.

    vectors = _embed_images(details)
    index = NearestNeighbors(n_neighbors=min(_NEIGHBOR_COUNT, len(vectors)), algorithm="brute").fit(vectors)
    distances, neighbors = index.kneighbors(vectors[queries])
    scores = distances**2 / 2
    for rows in np.array_split(np.arange(len(queries)), 1 + len(queries) // 16):
        scores[rows] -= _correlate_rings(rings[queries[rows], None], rings[neighbors[rows]]).max(
            axis=(2, 3, 4)
        )
    return np.take_along_axis(neighbors, scores.argsort(stable=True), axis=1)


def guess_transforms(rings: Complexes, centers: Complexes, pairs: Indices) -> Floats:
    """Return the best rotation and reflection of each pair about each center: (pairs, centers, 2, 2, 3)."""
    rotations = np.exp(1j * _ANGLES[_correlate_rings(*rings[pairs.T]).argmax(axis=-1)])
    first, second = centers[pairs.T]
    shifts = second[..., None] - rotations * np.stack([first, first.conj()], -1)
    return _create_transforms(rotations, np.array([1, -1]), shifts)


def _create_transforms(factors: Complexes, signs: Indices | int, shifts: Complexes) -> Floats:
    """Return the matrices of x + iy → factor × (x + sign × iy) + shift."""
    columns = np.stack([factors, 1j * signs * factors, shifts], -1)
    return np.stack([columns.real, columns.imag], -2, dtype=np.float32)


def _correlate_rings(first: Complexes, second: Complexes) -> Floats:
    """Return the correlations under rotations and under reflections: (pairs, centers, 2, angles)."""
    products = np.stack([np.einsum("...r,...r", rings, second) for rings in (first.conj(), first)], -2)
    return np.asarray(np.tensordot(products.view(np.float32), _WAVES, (-1, -1)))


def _embed_images(details: Floats) -> Floats:
    """Return unit vectors in the invariants that vary most between images, relative to random crops."""
    rng = np.random.default_rng(0)
    features = np.concatenate([*map(_compute_invariants, np.array_split(details, 1 + len(details) // 1024))])
    rows = rng.integers(len(details), size=_CROP_COUNT)
    crops = np.eye(2, 3) * rng.uniform(0.9, 1, (_CROP_COUNT, 1, 1))
    crops[..., 2] = rng.uniform(-0.08, 0.08, (_CROP_COUNT, 2))
    changes = _compute_invariants(warp_images(details[rows], crops.astype(np.float32))) - features[rows]
    features -= features.mean(axis=0)
    within = changes.T @ changes
    _, axes = eigh(features.T @ features, within + np.diag(0.1 * np.diag(within) + 1e-3))
    vectors = features @ axes[:, -_DIMENSION_COUNT:]
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9), np.float32)


def _compute_invariants(details: Floats) -> Floats:
    """Return features that no rotation or flip changes. Those of the spectrum also survive a shift."""
    points = get_points(details.shape[1])[:, None]
    frequencies = np.outer(np.exp(1j * np.pi * np.arange(12) / 12), np.linspace(1.5, 8, 6)).ravel()
    waves = np.clip(3 - 3 * abs(points), 0, 1) * np.exp(1j * np.pi * (points * frequencies).real)
    spectrum = abs(details.reshape(len(details), -1) @ waves.astype(np.complex64)).reshape(-1, 12, 6)
    harmonics = *project_rings(details)[0].swapaxes(0, 1), np.fft.rfft(np.sqrt(spectrum), axis=1)[:, :6]
    products = [
        (rings[..., step:] * rings[..., : rings.shape[2] - step].conj()).real.reshape(len(details), -1)
        for rings in harmonics
        for step in range(3)
    ]
    return np.hstack([np.sign(values) * np.sqrt(abs(values)) for values in products])
