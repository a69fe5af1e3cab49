"""The backbone `statistics`: the distribution, texture and ratios of the bands, with no weights."""

from collections.abc import Iterator
from itertools import combinations, pairwise

import torch
from torch import Tensor, nn

_CROP_DIVISORS = 1, 2, 4, 8, 16  # Of the side. A patch is often labelled by its centre.
_TEXTURE_CROP_DIVISORS = 1, 4
_QUANTILES = 0, 0.05, 0.25, 0.5, 0.75, 0.95, 1
_TEXTURE_STEPS = 1, 2, 4  # In px.
# Except for their means, adjacent bands are averaged into groups, which bounds the time and the features.
_MAX_GROUP_COUNT = 32
_MAX_PAIRED_GROUP_COUNT = 16
_STD_FLOOR = 0.1  # Added to divisors, so that a flat band gives no huge ratio.


class BandStatistics(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        """Return float32 features (batch, features) of images (batch, bands, size, size) in 0..255."""
        with torch.autocast(images.device.type, enabled=False):
            return torch.cat(list(_iterate_statistics(images.float().contiguous())), 1)


def _iterate_statistics(images: Tensor) -> Iterator[Tensor]:
    groups = _average_bands(images, _MAX_GROUP_COUNT)
    paired_groups = _average_bands(images, _MAX_PAIRED_GROUP_COUNT)
    frame_mean, frame_std = _compute_mean_and_std(groups.flatten(2))
    for divisor in _CROP_DIVISORS:
        crop = _crop_center(groups, divisor)
        pixels = crop.flatten(2)
        mean, std = _compute_mean_and_std(pixels)
        ranks = [round(quantile * (pixels.shape[2] - 1)) for quantile in _QUANTILES]
        yield _crop_center(images, divisor).mean((2, 3))
        yield std
        yield pixels.sort(2).values[..., ranks].flatten(1)
        if divisor > 1:
            yield mean - frame_mean
            yield (mean - frame_mean) / (frame_std + _STD_FLOOR)
        if divisor in _TEXTURE_CROP_DIVISORS:
            yield from _iterate_texture_statistics(crop, mean, std)
        if images.shape[1] > 1:
            paired_pixels = _crop_center(paired_groups, divisor).flatten(2)
            yield from _iterate_pair_statistics(paired_pixels, per_pixel=divisor in _TEXTURE_CROP_DIVISORS)


def _iterate_texture_statistics(crop: Tensor, mean: Tensor, std: Tensor) -> Iterator[Tensor]:
    """Yield each band's skewness and kurtosis, and the size and sparsity of its differences at each step."""
    scores = (crop.flatten(2) - mean[..., None]) / (std[..., None] + _STD_FLOOR)
    squares = scores.square()
    yield (squares * scores).mean(2)
    yield squares.square().mean(2)
    for step in _TEXTURE_STEPS:
        if step < crop.shape[3]:
            horizontal = crop[..., step:] - crop[..., :-step]
            vertical = crop[..., step:, :] - crop[..., :-step, :]
            differences = torch.cat([horizontal.flatten(2), vertical.flatten(2)], 2)
            contrast = differences.abs().mean(2)
            yield contrast
            yield contrast / (std + _STD_FLOOR)
            yield differences.square().mean(2).sqrt() / (contrast + _STD_FLOOR / 10)


def _iterate_pair_statistics(pixels: Tensor, *, per_pixel: bool) -> Iterator[Tensor]:
    """Yield the normalized difference of each pair of bands and, if `per_pixel`, its moments and correlation.

    pixels: (batch, bands, positions).
    """
    first, second = map(list, zip(*combinations(range(pixels.shape[1]), 2), strict=True))

    def compute_differences(values: Tensor) -> Tensor:
        first_values = values[:, first]
        second_values = values[:, second]
        return (first_values - second_values) / (first_values + second_values + 1)

    mean, std = _compute_mean_and_std(pixels)
    yield compute_differences(mean)
    if per_pixel:
        yield from _compute_mean_and_std(compute_differences(pixels))
        scores = (pixels - mean[..., None]) / (std[..., None] + _STD_FLOOR / 10)
        yield (scores @ scores.transpose(1, 2))[:, first, second] / pixels.shape[2]


def _compute_mean_and_std(pixels: Tensor) -> tuple[Tensor, Tensor]:
    mean = pixels.mean(2)
    return mean, (pixels - mean[..., None]).square().mean(2).sqrt()


def _crop_center(images: Tensor, divisor: int) -> Tensor:
    size = images.shape[3]
    margin = (size - max(2, size // divisor)) // 2
    return images[..., margin : size - margin, margin : size - margin]


def _average_bands(images: Tensor, max_count: int) -> Tensor:
    band_count = images.shape[1]
    if band_count <= max_count:
        return images
    bounds = [band_count * index // max_count for index in range(max_count + 1)]
    return torch.stack([images[:, start:stop].mean(1) for start, stop in pairwise(bounds)], 1)
