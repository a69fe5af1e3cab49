"""Proposing the pairs of images that may be copies, in a time that is nearly linear in their number."""

import numpy as np
from scipy.linalg import eigh

from tasks.data.folds import Indices
from tasks.grouping.alignment import (
    Complexes,
    Floats,
    correlate_rotations,
    get_points,
    project_rings,
    warp_images,
)

_DIMENSION_COUNT = 64
_CROP_COUNT = 600
_NEIGHBOR_COUNT = 16
_QUERIES_PER_CELL = 256
_CANDIDATES_PER_CELL = 8192


def embed_images(details: Floats) -> Floats:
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


def propose_pairs(vectors: Floats, rings: Complexes, queries: Indices, sets: Indices) -> Indices:
    """Return (pairs, 2): `queries` with their neighbors in other sets, the most similar pairs first."""
    centers = vectors[queries[::_QUERIES_PER_CELL]]
    cells = (vectors[queries] @ centers.T).argmax(axis=1)
    pairs, scores = [], []
    for cell in np.unique(cells):
        members = queries[cells == cell]
        candidates = np.argsort(-vectors @ vectors[members].mean(axis=0))[:_CANDIDATES_PER_CELL]
        count = min(_NEIGHBOR_COUNT, len(candidates))
        for rows in np.array_split(members, 1 + len(members) // _QUERIES_PER_CELL):
            similarity = vectors[rows] @ vectors[candidates].T
            similarity[sets[rows, None] == sets[candidates]] = -np.inf
            nearest = np.argpartition(similarity, -count)[:, -count:]
            pairs.append(np.column_stack([rows.repeat(count), candidates[nearest].ravel()]))
            correlation = correlate_rotations(*rings[pairs[-1].T]).max(axis=(1, 2))
            scores.append(np.take_along_axis(similarity, nearest, 1).ravel() + correlation)
    return np.asarray(np.concatenate(pairs)[np.argsort(-np.concatenate(scores), kind="stable")])


def _compute_invariants(details: Floats) -> Floats:
    """Return features that no rotation or flip changes. Those of the spectrum also survive a shift."""
    points = get_points(details.shape[1])[:, None]
    frequencies = np.outer(np.exp(1j * np.pi * np.arange(12) / 12), np.linspace(1.5, 8, 6)).ravel()
    waves = np.clip(3 - 3 * abs(points), 0, 1) * np.exp(1j * np.pi * (points * frequencies).real)
    spectrum = abs(details.reshape(len(details), -1) @ waves.astype(np.complex64)).reshape(-1, 12, 6)
    products = [
        (rings[..., step:] * rings[..., : rings.shape[2] - step].conj()).real.reshape(len(details), -1)
        for rings in (
            *project_rings(details)[0].swapaxes(0, 1),
            np.fft.rfft(np.sqrt(spectrum), axis=1)[:, :6],
        )
        for step in range(3)
    ]
    return np.hstack([np.sign(values) * np.sqrt(abs(values)) for values in products])
