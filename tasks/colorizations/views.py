"""Colorizations that show a backbone another aspect of an image or of a stack of channels."""

import math

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

_BLUR_WIDTH = 1 / 12  # The standard deviation of the neighborhood, as a fraction of the side.
_CONTRAST_GAIN = 48  # Grey levels for one standard deviation.
_CROP_DEVIATIONS = 2.4  # Half the side of a crop, in standard deviations. A disc has a radius of 2.
_MIN_CROP_FRACTION = 0.25
# The optical densities of haematoxylin, eosin and DAB in red, green and blue (Ruifrok and Johnston, 2001).
_STAIN_DENSITIES = torch.tensor([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
_STAIN_UNMIXING = torch.linalg.inv(_STAIN_DENSITIES)


def select_bands(indices: tuple[int, ...], stacks: Tensor) -> Tensor:
    """Return three bands as red, green and blue, or one band in grey."""
    return torch.stack([stacks[:, indices[plane % len(indices)]] for plane in range(3)], 1)


def normalize_local_contrast(stacks: Tensor) -> Tensor:
    """Return each frame's deviation from its neighborhood, relative to the contrast there."""
    deviations = stacks - _blur(stacks)
    contrast = _blur(deviations.square()).sqrt()
    # The frame's mean contrast stops noise in flat regions from being amplified without limit.
    return _scale_deviations(deviations / (0.5 * (contrast + contrast.mean((2, 3), keepdim=True)) + 0.1))


def separate_stains(stacks: Tensor) -> Tensor:
    """Return the transmitted light of haematoxylin, eosin and DAB, by colour deconvolution."""
    densities = -((stacks + 1) / 256).log()
    amounts = torch.einsum("schw,ck->skhw", densities, _STAIN_UNMIXING)
    return (192 * (-amounts).exp()).clamp(0, 255)


def compute_spectral_cosines(stacks: Tensor) -> Tensor:
    """Return the level, slope and curvature of each pixel's spectrum, standardized in each sample.

    For smooth spectra these approximate the first principal components, and need no fit to the data.
    """
    band_count = stacks.shape[1]
    basis = torch.cos(math.pi / band_count * torch.outer(torch.arange(3), torch.arange(band_count) + 0.5))
    components = torch.einsum("kn,snhw->skhw", basis / band_count, stacks)
    deviations = components - components.mean((2, 3), keepdim=True)
    return _scale_deviations(deviations / (deviations.square().mean((2, 3), keepdim=True).sqrt() + 0.1))


def crop_foreground(stacks: Tensor) -> Tensor:
    """Return the foreground, centred, magnified and turned. Nothing is mirrored, so chirality remains."""
    grid = affine_grid(locate_foreground(stacks), list(stacks.shape), align_corners=False)
    return grid_sample(stacks, grid, padding_mode="border", align_corners=False)


def locate_foreground(stacks: Tensor) -> Tensor:
    """Return affine matrices (samples, 2, 3) from positions in the crop to positions in the sample.

    The foreground is what differs from the border. Its long axis becomes horizontal, with the tail at right.
    """
    grey = stacks.mean(1)
    border = torch.cat([grey[:, 0], grey[:, -1], grey[:, :, 0], grey[:, :, -1]], 1).mean(1)
    contrast = (grey - border[:, None, None]).abs().flatten(1)
    weights = (contrast - contrast.mean(1, keepdim=True)).clamp(min=0).sqrt() + 1e-6
    weights = (weights / weights.sum(1, keepdim=True))[..., None]
    positions = affine_grid(torch.eye(2, 3)[None], [1, 1, *grey.shape[1:]], align_corners=False).flatten(1, 2)
    center = (weights * positions).sum(1)
    offsets = positions - center[:, None]
    covariance = (weights * offsets).mT @ offsets
    angle = torch.atan2(2 * covariance[:, 0, 1], covariance[:, 0, 0] - covariance[:, 1, 1]) / 2
    axis = torch.stack([angle.cos(), angle.sin()], 1)
    lengths = offsets @ axis[..., None]
    scale = (_CROP_DEVIATIONS * (weights * lengths**2).sum(1).sqrt()).clamp(_MIN_CROP_FRACTION, 1.0)
    axis = axis * torch.where((weights * lengths**3).sum(1) < 0, -scale, scale)
    return torch.stack([axis, torch.stack([-axis[:, 1], axis[:, 0]], 1), center], 2)


def _scale_deviations(deviations: Tensor) -> Tensor:
    return (128 + _CONTRAST_GAIN * deviations).clamp(0, 255)


def _blur(stacks: Tensor) -> Tensor:
    def build_matrix(length: int) -> Tensor:
        positions = torch.arange(length) / length
        return (-((positions[:, None] - positions) / _BLUR_WIDTH).square() / 2).clamp(min=-30).softmax(1)

    return build_matrix(stacks.shape[2]) @ stacks @ build_matrix(stacks.shape[3]).T
