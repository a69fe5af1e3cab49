"""HSVPP (Nanni et al., 2023): one hue per light, followed by brightening and haze removal."""

import torch
from torch import Tensor

_BRIGHTEN_AMOUNT = 0.2
_DEHAZE_AMOUNT = 0.5
_GAMMA = 0.75
_CLIPPED_FRACTION = 0.001  # The fraction of each channel that is saturated at either end.


def fuse_hues(stacks: Tensor) -> Tensor:
    """Assign the hue i/N to frame i, sum the squared RGB values and rescale the image to 0..255."""
    frame_count = stacks.shape[1]
    # 256/255 because the paper counts hues in steps of 16 out of 255.
    hues = torch.arange(frame_count, device=stacks.device, dtype=torch.float64) * (256 / 255 / frame_count)
    sectors = (torch.arange(5, 0, -2, device=stacks.device)[:, None] + 6 * hues) % 6
    colors = 1 - torch.minimum(sectors, 4 - sectors).clamp(0, 1)
    # In float32, a few pixels would round differently from the paper's images.
    sums = torch.einsum("kn,snhw->skhw", colors.square(), stacks.to(torch.float64, copy=True).square_())
    return _stretch_contrast(sums, sums.amin((1, 2, 3), keepdim=True), sums.amax((1, 2, 3), keepdim=True))


def enhance_contrast(images: Tensor) -> Tensor:
    """Brighten dark areas by dehazing the negative, dehaze the result, and stretch its contrast."""
    brightened = 1 - _remove_haze(1 - images / 255, _BRIGHTEN_AMOUNT)
    dehazed = _remove_haze(brightened, _DEHAZE_AMOUNT) ** _GAMMA
    values = dehazed.flatten(2)
    clipped_count = 1 + int(_CLIPPED_FRACTION * values.shape[2])
    low = values.topk(clipped_count, largest=False).values[..., -1, None, None]
    high = values.topk(clipped_count, largest=True).values[..., -1, None, None]
    return _stretch_contrast(dehazed, low, high)


def _stretch_contrast(images: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return 255 * ((images - low) / (high - low).clamp(min=1e-12)).clamp(0, 1)


def _remove_haze(images: Tensor, amount: float) -> Tensor:
    """Apply the dark channel prior (He, Sun and Tang, 2009), for white haze and values in 0..1."""
    haze = amount * images.amin(1, keepdim=True)
    return ((images - haze) / (1 - haze)).clamp(0, 1)
