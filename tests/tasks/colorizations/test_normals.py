import math

import pytest
import torch

from tasks.colorizations.builtin import COLORIZATIONS
from tasks.colorizations.normals import compute_normal_maps, render_relit_view
from tasks.models.transforms import apply_transforms, get_orientation_matrices, sample_affine_matrices
from tasks.recipe import Recipe

SIZE = 64
Y, X = torch.meshgrid(*[(torch.arange(SIZE) + 0.5) * 2 / SIZE - 1] * 2, indexing="ij")


def compute_expected_normals(matrix=None):
    """Return the normals of two Gaussian peaks, after an affine map from output to input position."""
    position = torch.stack([X, Y], -1).requires_grad_()
    x, y = (position if matrix is None else position @ matrix[:, :2].T + matrix[:, 2]).unbind(-1)
    height = 0.3 * torch.exp(-6 * x**2 - 9 * y**2) + 0.1 * torch.exp(-20 * ((x - 0.3) ** 2 + (y + 0.2) ** 2))
    slopes = torch.autograd.grad(height.sum(), position)[0].permute(2, 0, 1)
    return torch.nn.functional.normalize(torch.cat([-slopes, torch.ones(1, SIZE, SIZE)]), dim=0)


def render_stack(first_angle=0.0, direction=1, light_count=16):
    angles = first_angle + direction * torch.arange(light_count) * 2 * math.pi / light_count
    lights = torch.stack([angles.cos(), angles.sin(), torch.ones(light_count)], 1) / math.sqrt(2)
    return 250 * torch.einsum("lk,khw->lhw", lights, compute_expected_normals()).clamp(min=0)[None]


def compute_max_error(image, normals):
    return float((image[0, :2] / 127.5 - 1 - normals[:2]).abs().max())


@pytest.mark.parametrize("first_angle", [0, 0.7, 3, 5.2])
@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("light_count", [5, 16])
def test_normals_are_recovered_for_any_first_angle_and_direction(first_angle, direction, light_count):
    assert (
        compute_max_error(
            compute_normal_maps(render_stack(first_angle, direction, light_count)), compute_expected_normals()
        )
        < 0.04
    )


def test_transformed_normals_equal_those_of_the_transformed_surface():
    recipe = Recipe(size=SIZE, mirror=True, stretch=2, wobble=30, shift=0.1)
    normal_maps = compute_normal_maps(render_stack())
    for matrix in [
        *get_orientation_matrices(recipe),
        *sample_affine_matrices(recipe, 8, torch.Generator().manual_seed(0))[1],
    ]:
        image = apply_transforms(COLORIZATIONS["normals"], normal_maps, torch.tensor([0]), matrix[None])
        assert compute_max_error(image, compute_expected_normals(matrix)) < 0.04


def test_a_relit_view_is_the_surface_under_one_directional_light():
    normal_maps = compute_normal_maps(render_stack())
    normals = compute_expected_normals().flatten(1).T
    lights = []
    for view in range(1, 6):
        shading = render_relit_view(normal_maps, torch.tensor([view]), torch.eye(2)[None])[0, 2].flatten()
        lights.append(torch.linalg.lstsq(normals, shading[:, None]).solution[:, 0])
        assert (normals @ lights[-1] - shading).abs().mean() < 1
    assert torch.pdist(torch.stack(lights)).min() > 20
