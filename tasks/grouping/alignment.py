"""Aligning pairs of small square images, and measuring whether their detail agrees.

A point is a complex number, and the sides of an image are at ±1. Only the inscribed disc is compared,
because a rotation fills the corners.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d

type Floats = NDArray[np.float32]
type Complexes = NDArray[np.complex64]

_DISC_RADIUS = 0.94
_COMPARED_RADIUS = 0.85
_HARMONICS = np.arange(8)
_ANGLES = np.linspace(0, 2 * np.pi, 48, endpoint=False)
# The rotations, followed by the reflections.
_ORIENTATIONS = np.array(
    [
        [[np.cos(a), -sign * np.sin(a), 0], [np.sin(a), sign * np.cos(a), 0]]
        for sign in (1, -1)
        for a in _ANGLES
    ],
    np.float32,
)


@cache
def get_points(size: int) -> Complexes:
    """Return the centers of the pixels, row by row: (size²,)."""
    axis = np.linspace(-1, 1, 2 * size + 1)[1::2]
    return np.ravel(axis + 1j * axis[:, None]).astype(np.complex64)


def warp_images(images: Floats, transforms: Floats, points: Complexes | None = None) -> Floats:
    """Return each image's bilinear values at `points` under its affine transform: (images, 2, 3)."""
    size = images.shape[1]
    coordinates = _get_coordinates(get_points(size) if points is None else points)
    positions = (transforms.swapaxes(0, 1) * (size / 2)) @ coordinates + (size - 1) / 2
    corners = np.floor(positions.clip(0, size - 1.001, out=positions))
    x, y = positions - corners
    indices = (corners[1] * size + corners[0]).astype(int) + size**2 * np.arange(len(images))[:, None]
    a, b, c, d = (images.ravel()[k:].take(indices, mode="wrap") for k in (0, 1, size, size + 1))
    top = a + x * (b - a)
    values: Floats = top + y * (c + x * (d - c) - top)
    return values.reshape(images.shape) if points is None else values


def extract_detail(images: Floats, sigmas: tuple[float, float, float], floor: float) -> Floats:
    """Return the band between two blurs, divided by its contrast within a third, so exposure cancels.

    floor: the fraction of the mean energy below which faint detail is no longer amplified.
    """
    size = images.shape[1]
    disc = np.asarray(abs(get_points(size)) < _DISC_RADIUS, np.float32).reshape(size, size)

    def blur(values: Floats, sigma: float) -> Floats:
        kernel = _get_kernel(size, sigma)
        blurred: Floats = kernel @ (values.reshape(-1, size) @ kernel).reshape(values.shape)
        blurred *= disc / (kernel @ disc @ kernel + 1e-9)
        return blurred

    images = images * disc
    band = blur(images, sigmas[0]) - blur(images, sigmas[1])
    energy = blur(band**2, sigmas[2])
    energy += floor * energy.mean((1, 2), keepdims=True) + 0.02
    return np.asarray(band / np.sqrt(energy))


def project_rings(images: Floats) -> tuple[Complexes, Floats]:
    """Return the angular Fourier coefficients of 5 rings, (images, 2, harmonics, 5), and their 2 centers.

    One center is the image's, which suits a texture. The other follows the strongest detail in a crop.
    """
    count, size, _ = images.shape
    moments = np.square(images**2).reshape(count, -1) @ _get_coordinates(get_points(size)).T
    shifts = np.tile(_ORIENTATIONS[0], (count, 1, 1))
    shifts[..., 2] = centers = moments[:, :2] / (moments[:, 2:] + 1e-9)
    rings = np.stack([images, warp_images(images, shifts)], 1).reshape(2 * count, -1) @ _get_ring_basis(size)
    rings /= np.linalg.norm(rings, axis=1, keepdims=True) + 1e-9
    return rings.view(np.complex64).reshape(count, 2, len(_HARMONICS), -1), np.stack(
        [0 * centers, centers], 1
    )


def correlate_rotations(first: Complexes, second: Complexes) -> Floats:
    """Return the correlation of pairs of rings: (pairs, centers, orientations)."""
    products = np.stack([np.einsum("pchr,pchr->pch", rings, second) for rings in (first.conj(), first)], 2)
    waves = np.exp(-1j * np.outer(_ANGLES, _HARMONICS)).astype(np.complex64).view(np.float32)
    return np.reshape(products.view(np.float32).reshape(4 * len(first), -1) @ waves.T, (len(first), 2, -1))


def guess_transforms(rings: Complexes, centers: Floats, pairs: NDArray[np.int64]) -> Floats:
    """Return the rigid transform that best aligns each pair. An image paired with itself is reflected."""
    first, second = pairs.T
    correlations = correlate_rotations(rings[first], rings[second])
    correlations[first == second, :, : len(_ANGLES)] = -np.inf
    kinds, orientations = np.divmod(correlations.reshape(len(pairs), -1).argmax(axis=1), len(_ORIENTATIONS))
    transforms: Floats = _ORIENTATIONS[orientations]
    transforms[..., 2] = centers[second, kinds] - np.matvec(transforms[..., :2], centers[first, kinds])
    return transforms


def align_images(first: Floats, second: Floats, transforms: Floats, step_count: int) -> tuple[Floats, Floats]:
    """Return the transforms of `second` after Gauss-Newton steps, and 1 − its correlation with `first`."""
    size = first.shape[1]
    [indices] = np.nonzero(abs(get_points(size)) < _COMPARED_RADIUS)
    points = get_points(size)[indices]
    target, *neighbors = (first.reshape(-1, size**2).take(indices + k, 1) for k in (0, 1, size, -1, -size))
    gradients = (np.stack(neighbors[:2], 1) - np.stack(neighbors[2:], 1)) * (size / 4)
    jacobian = (gradients[:, :, None] * _get_coordinates(points)).reshape(-1, 6, len(points))
    inverse = np.linalg.inv(jacobian @ jacobian.mT + size**2 * np.eye(6, dtype=np.float32))
    for _ in range(step_count):
        steps = inverse @ (jacobian @ (warp_images(second, transforms, points) - target)[..., None])
        transforms = transforms - transforms[..., :2] @ steps.reshape(-1, 2, 3)
    is_shared = np.square(transforms @ _get_coordinates(points)).sum(1) < _DISC_RADIUS**2
    target *= is_shared
    warped = warp_images(second, transforms, points)
    norms = np.sqrt(np.vecdot(target, target) * np.vecdot(warped * is_shared, warped))
    return transforms, 1 - np.vecdot(target, warped) / (norms + 1e-9)


def _get_coordinates(points: Complexes) -> Floats:
    return np.stack([points.real, points.imag, np.ones(len(points), np.float32)])


@cache
def _get_kernel(size: int, sigma: float) -> Floats:
    return gaussian_filter1d(np.eye(size, dtype=np.float32), sigma)


@cache
def _get_ring_basis(size: int) -> Floats:
    points = get_points(size)[:, None, None]
    radii = np.linspace(0.1, 0.75, 5)
    basis = np.exp(-50 * (abs(points) - radii) ** 2 - 1j * np.angle(points) * _HARMONICS[:, None])
    return np.asarray(basis / np.linalg.norm(basis, axis=0), np.complex64).reshape(size**2, -1).view("f4")
