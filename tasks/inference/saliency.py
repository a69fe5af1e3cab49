"""Where in an image a candidate finds evidence for a class, measured by occlusion.

Gradients are cheaper, but those of a transformer miss most planted cues.
"""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, affine_grid, grid_sample, interpolate, one_hot, pad

from tasks.heads import KERNEL_HEADS
from tasks.inference.batches import copy_to_device, run_with_cpu_fallback
from tasks.inference.fold_models import FoldModels, LoadedModel
from tasks.models.network import Network
from tasks.models.pooling import pool_depths
from tasks.models.transforms import apply_transforms, get_orientation_matrices
from tasks.runtime.device import as_tensor, map_in_threads, use_full_precision

_GRID_SIZE = 8  # Windows along each side.
_WINDOW_WIDTH = 0.08  # The standard deviation of a window, as a fraction of the side.
_PEAK_OPACITY = 1.5  # Above 1, so that the centre of a window is hidden completely.
_MAP_SIZE = 64
_BATCH_SIZE = 5  # Samples for one call of the heads, each of which reads all its support vectors.


@use_full_precision()
def compute_saliency(
    models: FoldModels,
    channels: NDArray[np.generic],
    head_weights: Mapping[str, float],
    targets: NDArray[np.int64],
    device: torch.device,
) -> NDArray[np.float32]:
    """Return maps (samples, size, size) of how far hiding each region lowers the lead of `targets`.

    `head_weights` multiply each head's logits. One fold model, orientation and view is occluded.
    """
    model = models.load_models(channels.shape[1])[0]
    return run_with_cpu_fallback(partial(_compute_maps, model, channels, head_weights, targets), device)


def _compute_maps(
    model: LoadedModel,
    channels: NDArray[np.generic],
    head_weights: Mapping[str, float],
    targets: NDArray[np.int64],
    device: torch.device,
) -> NDArray[np.float32]:
    network = copy_to_device(model.network, device)
    matrix = get_orientation_matrices(network.recipe)[:1]
    windows = _create_windows().to(device)  # In the coordinates of the backbone's input.
    # Pooling the feature maps again takes no forward pass, but does not change a class token.
    reads_maps = any(
        head not in KERNEL_HEADS or KERNEL_HEADS[head].subset != "final_features" for head in head_weights
    )
    occlude = _occlude_feature_maps if network.recipe.pooling == "depths" and reads_maps else _occlude_pixels

    def compute_features(sample: Tensor) -> Tensor:
        """Return (windows, orientations, views, features) for one sample."""
        view = torch.zeros(1, dtype=torch.long, device=device)
        image = apply_transforms(network.colorization, sample, view, matrix.to(device))
        occluded: Tensor = network.neck(torch.cat(list(occlude(network, image, windows))))
        if network.get_tta_shape(sample.shape[1])[:2] == (1, 1):
            return occluded[:, None, None]
        features = network.compute_tta_features(sample).repeat(len(windows), 1, 1, 1)
        features[:, 0] += (occluded - occluded[0])[:, None]
        return features

    @torch.no_grad()
    def compute_batch(rows: Tensor) -> Tensor:
        features = torch.cat(list(map(compute_features, as_tensor(channels)[rows].to(device).split(1)))).cpu()
        features = pad(features, (0, network.recipe.covariate_width))  # As for empty cells.
        logits = torch.stack(
            [weight * model.compute_logits(head, features) for head, weight in head_weights.items()]
        )
        contrasts = one_hot(as_tensor(targets)[rows], network.class_count) - 1 / network.class_count
        leads = (logits.sum(0).mean(0).view(len(rows), len(windows), -1) * contrasts[:, None]).sum(2)
        drops = leads[:, :1] - leads[:, 1:]
        # Hiding anything changes the lead a little, so the median window is the baseline.
        excesses = drops - drops.median(1, keepdim=True).values.clamp(min=0)
        maps: Tensor = torch.tensordot(excesses, windows[1:].cpu(), dims=1)
        return maps

    batches = torch.arange(len(channels)).split(_BATCH_SIZE)
    maps = torch.cat(list(map_in_threads(compute_batch, batches, None if device.type == "cpu" else 1)))
    return interpolate(invert_transform(maps, matrix), channels.shape[-1], mode="bilinear")[:, 0].numpy()


def invert_transform(maps: Tensor, matrices: Tensor) -> Tensor:
    """Return `maps` of images transformed by `matrices` (1 or samples, 2, 3) in the original coordinates.

    What was cropped is 0.
    """
    rotations = matrices[:, :, :2].inverse()
    inverse = torch.cat([rotations, -rotations @ matrices[:, :, 2:]], 2).expand(len(maps), 2, 3)
    return grid_sample(maps, affine_grid(inverse, list(maps.shape), align_corners=False), align_corners=False)


def _create_windows() -> Tensor:
    """Return Gaussians (windows, 1, size, size). The first window hides nothing."""
    positions, centers = ((torch.arange(count) + 0.5) / count for count in (_MAP_SIZE, _GRID_SIZE))
    profiles = torch.exp(-((positions - centers[:, None]) / _WINDOW_WIDTH).square() / 2)
    windows = torch.einsum("ay,bx->abyx", profiles, profiles).flatten(0, 1)
    return torch.cat([torch.zeros_like(windows[:1]), windows])[:, None]


def _hide_windows(values: Tensor, windows: Tensor) -> Tensor:
    """Return values (1, channels, height, width) once for each window, which is filled with their mean."""
    opacity = adaptive_avg_pool2d((_PEAK_OPACITY * windows).clamp(max=1), (values.shape[2], values.shape[3]))
    return torch.addcmul(values, opacity, values.mean((2, 3), keepdim=True) - values)


def _occlude_pixels(network: Network, image: Tensor, windows: Tensor) -> Iterator[Tensor]:
    for batch in windows.split(network.get_batch_size(image.device)):
        yield network.trunk(_hide_windows(image, batch))


def _occlude_feature_maps(network: Network, image: Tensor, windows: Tensor) -> Iterator[Tensor]:
    image = network.trunk.normalize_images(image)
    feature_maps, class_tokens = network.trunk.compute_feature_maps(image)
    image = image.contiguous()  # Reductions over three interleaved channels are slow.
    for batch in windows.split(4):  # Few enough to stay in the CPU's cache.
        hidden_image, *hidden_maps = (_hide_windows(values, batch) for values in (image, *feature_maps))
        blocks = pool_depths(
            hidden_image, hidden_maps, [token.expand(len(batch), -1) for token in class_tokens]
        )
        yield torch.cat([values for _, values in blocks], 1)
