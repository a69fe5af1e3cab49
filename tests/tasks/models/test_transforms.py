import numpy as np
import pytest
import torch

from tasks.colorizations.builtin import COLORIZATIONS
from tasks.models.transforms import apply_transforms, get_orientation_matrices, sample_affine_matrices
from tasks.recipe import Recipe

IMAGE = np.random.default_rng(0).integers(256, size=(3, 16, 16))


def transform_image(affine_matrices):
    channels = torch.from_numpy(IMAGE).expand(len(affine_matrices), -1, -1, -1)
    return (
        apply_transforms(
            COLORIZATIONS["rgb"], channels, torch.zeros(len(affine_matrices)).long(), affine_matrices
        )
        .round()
        .long()
        .numpy()
    )


@pytest.mark.parametrize("turns", [1, 2, 4])
@pytest.mark.parametrize("mirror", [False, True])
def test_orientations_equal_numpy_rotations_and_flips(turns, mirror):
    flips = [IMAGE, IMAGE[..., ::-1]][: 1 + mirror]
    expected = {
        np.rot90(flip, rotation_index * 4 // turns, (1, 2)).tobytes()
        for flip in flips
        for rotation_index in range(turns)
    }
    images = transform_image(get_orientation_matrices(Recipe(turns=turns, mirror=mirror)))
    assert {image.tobytes() for image in images} == expected
    assert (images[0] == IMAGE).all()


def test_no_matrix_reflects_when_mirror_is_false():
    recipe = Recipe(mirror=False, stretch=2, wobble=180, shift=0.2)
    _, affine_matrices = sample_affine_matrices(recipe, 500, torch.Generator().manual_seed(0))
    assert (affine_matrices[:, :, :2].det() > 0).all()


def test_axes_are_scaled_independently_between_one_and_stretch():
    _, affine_matrices = sample_affine_matrices(
        Recipe(turns=1, wobble=0, stretch=2), 2000, torch.Generator().manual_seed(0)
    )
    factors = 1 / affine_matrices.diagonal(dim1=1, dim2=2).numpy()
    assert np.quantile(factors, [0, 0.5, 1]) == pytest.approx([1, 1.5, 2], abs=0.03)
    assert abs(np.corrcoef(factors.T)[0, 1]) < 0.1


def test_shifts_are_integer_pixel_offsets():
    _, affine_matrices = sample_affine_matrices(
        Recipe(size=16, turns=1, wobble=0, shift=0.125), 10, torch.Generator().manual_seed(0)
    )
    for image, (shift_x, shift_y) in zip(
        transform_image(affine_matrices), (affine_matrices[:, :, 2] * 8).round().int().tolist(), strict=True
    ):
        assert (
            image[:, 2:-2, 2:-2] == IMAGE[:, 2 + shift_y : 14 + shift_y, 2 + shift_x : 14 + shift_x]
        ).all()
