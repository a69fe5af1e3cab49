"""Aligning pairs of small square images, and measuring whether their texture agrees.

A point is a complex number, and the sides of an image are at ±1. Only the inscribed disc is compared,
because a rotation fills the corners. A residual is 1 − a correlation.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d

type Floats = NDArray[np.float32]
type Complexes = NDArray[np.complex64]

_DISC_RADIUS = 0.93
_ALIGNED_RADIUS = 0.85
_STEP_COUNT = 4
_MIN_TEXTURE_ENERGY = 0.1  # In squared grey levels. Fainter texture is not amplified.
_PRIOR_ENERGY = 0.01  # For each pixel. It counts as uncorrelated, so that a single corner is no evidence.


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


def extract_detail(images: Floats) -> Floats:
    """Return a band of fine detail, divided by its local contrast, so that the exposure cancels."""
    disc = np.asarray(abs(get_points(images.shape[1])) < _DISC_RADIUS, np.float32).reshape(images.shape[1:])

    def blur_disc(values: Floats, sigma: float) -> Floats:
        return _blur(values * disc, sigma) * (disc / (_blur(disc, sigma) + 1e-9))

    band = blur_disc(images, 0.8) - blur_disc(images, 1.8)
    energy = blur_disc(band**2, 1.8)
    return np.asarray(band / np.sqrt(energy + 0.01 * energy.mean((1, 2), keepdims=True) + 0.02))


def align_images(first: Floats, second: Floats, transforms: Floats) -> tuple[Floats, Floats]:
    """Return the transforms of `second` after Gauss-Newton steps, and its residuals against `first`."""
    size = first.shape[1]
    [indices] = np.nonzero(abs(get_points(size)) < _ALIGNED_RADIUS)
    points = get_points(size)[indices]
    target, *neighbors = (first.reshape(-1, size**2).take(indices + k, 1) for k in (0, 1, size, -1, -size))
    gradients = (np.stack(neighbors[:2], 1) - np.stack(neighbors[2:], 1)) * (size / 4)
    jacobian = (gradients[:, :, None] * _get_coordinates(points)).reshape(-1, 6, len(points))
    inverse = np.linalg.inv(jacobian @ jacobian.mT + size**2 * np.eye(6, dtype=np.float32))
    for _ in range(_STEP_COUNT):
        steps = inverse @ (jacobian @ (warp_images(second, transforms, points) - target)[..., None])
        transforms = transforms - transforms[..., :2] @ steps.reshape(-1, 2, 3)
    return transforms, _compute_residuals(target, warp_images(second, transforms, points), transforms, points)


def compare_textures(first: Floats, second: Floats, transforms: Floats) -> Floats:
    """Return the residuals of the fine detail along the contours of aligned images.

    Objects of one kind have the same edges, so the derivative across a contour is left out. What remains
    is texture and noise, with equal weight in every part of the image. The plain detail must agree too,
    since different objects can share a background or the pattern noise of a sensor.
    """
    images = np.stack([first, warp_images(second, transforms)])
    bands = _blur(images, 0.8) - _blur(images, 1.2)
    band_y, band_x = np.gradient(bands, axis=(-2, -1))
    normal_y, normal_x = np.gradient(_blur(images.sum(axis=0), 2), axis=(-2, -1))
    textures = (band_x * normal_y - band_y * normal_x) / np.sqrt(normal_x**2 + normal_y**2 + 1e-6)
    textures /= np.sqrt(_blur(textures**2, 1.5) + _MIN_TEXTURE_ENERGY)
    points = get_points(first.shape[1])
    values = np.stack([textures, bands], 1).reshape(2, 2, -1, len(points))
    return np.asarray(_compute_residuals(values[0], values[1], transforms, points).max(axis=0))


def measure_local_mismatch(first: Floats, second: Floats, transforms: Floats) -> Floats:
    """Return the largest local residual of aligned images. It is damped where their detail is faint."""
    images = np.stack([first, warp_images(second, transforms)])
    is_shared = _get_shared_mask(transforms, get_points(first.shape[1]), _ALIGNED_RADIUS)
    bands = (_blur(images, 0.8) - _blur(images, 1.8)) * is_shared.reshape(first.shape)
    norms = np.sqrt(_blur(bands**2, 2).prod(axis=0))
    damping = 3 * norms.mean((1, 2), keepdims=True) + 1e-6
    return np.asarray(((norms - _blur(bands.prod(axis=0), 2)) / (norms + damping)).max((1, 2)))


def _get_shared_mask(transforms: Floats, points: Complexes, radius: float) -> NDArray[np.bool]:
    return np.maximum(np.linalg.norm(transforms @ _get_coordinates(points), axis=1), abs(points)) < radius


def _compute_residuals(first: Floats, second: Floats, transforms: Floats, points: Complexes) -> Floats:
    is_shared = _get_shared_mask(transforms, points, _DISC_RADIUS)
    first = first * is_shared
    norms = np.sqrt(np.vecdot(first, first) * np.vecdot(second * is_shared, second))
    return np.asarray(1 - np.vecdot(first, second) / (norms + _PRIOR_ENERGY * len(points)))


def _get_coordinates(points: Complexes) -> Floats:
    return np.stack([points.real, points.imag, np.ones(len(points), np.float32)])


def _blur(images: Floats, sigma: float) -> Floats:
    kernel = _get_kernel(images.shape[-1], sigma)
    return np.asarray(kernel @ (images.reshape(-1, len(kernel)) @ kernel).reshape(images.shape))


@cache
def _get_kernel(size: int, sigma: float) -> Floats:
    return gaussian_filter1d(np.eye(size, dtype=np.float32), sigma)
