"""Rotation, mirroring, scaling and translation of a batch in a single resampling step."""

import math

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, pad

from tasks.colorizations.builtin import Colorization
from tasks.recipe import Recipe


def get_orientation_matrices(recipe: Recipe) -> Tensor:
    """Return affine matrices (orientations, 2, 3) from output to input position, in the recipe's view."""
    indices = [
        4 * is_mirrored + turn
        for is_mirrored in range(1 + recipe.mirror)
        for turn in range(0, 4, 4 // recipe.turns)
    ]
    view = _create_orientation_matrix(recipe.orientation) / recipe.zoom
    with torch.autocast("cpu", enabled=False):  # A caller may use bfloat16.
        return pad(torch.stack([view @ _create_orientation_matrix(index) for index in indices]), (0, 1))


def _create_orientation_matrix(index: int) -> Tensor:
    cos = round(math.cos(index * math.pi / 2))
    sin = round(math.sin(index * math.pi / 2))
    sign = -1 if index >= 4 else 1
    return torch.tensor([[sign * cos, -sin], [sign * sin, cos]], dtype=torch.float32)


def sample_affine_matrices(recipe: Recipe, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return random orientations (count,) and their matrices (count, 2, 3).

    Each matrix includes a random rotation, scaling and translation within the limits in `recipe`.
    """
    orientations = torch.randint(recipe.orientation_count, (count,), generator=generator)
    affine_matrices = get_orientation_matrices(recipe)[orientations]
    angles = math.radians(recipe.wobble) * (2 * torch.rand(count, generator=generator) - 1)
    rotations = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], 1).view(count, 2, 2)
    affine_matrices[:, :, :2] = rotations @ affine_matrices[:, :, :2]
    affine_matrices[:, :, :2] /= 1 + (recipe.stretch - 1) * torch.rand(count, 1, 2, generator=generator)
    # Shifts are integers, because a subpixel shift would blur the training images but not the test images.
    max_shift = round(recipe.shift * recipe.size)
    affine_matrices[:, :, 2] = torch.randint(-max_shift, max_shift + 1, (count, 2), generator=generator) * (
        2 / recipe.size
    )
    return orientations, affine_matrices


def apply_transforms(
    colorization: Colorization, channels: Tensor, views: Tensor, affine_matrices: Tensor
) -> Tensor:
    """Return the backbone's input images for the quantized `channels`, in both training and inference."""
    images = colorization.show(channels.float(), views, affine_matrices[:, :, :2])
    grid = affine_grid(affine_matrices, list(images.shape), align_corners=False)
    return grid_sample(images, grid, padding_mode="border", align_corners=False)
