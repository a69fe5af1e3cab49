"""Surface normals from a ring of lights, by photometric stereo (Woodham, 1980)."""

import math

import torch
from torch import Tensor

_DARK_OFFSET = 4.0  # In gray levels. Flattens the normals of the unlit background, which are only noise.
_INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def compute_normal_maps(stacks: Tensor) -> Tensor:
    """Return (samples, 3, height, width) in 0..255: the normal's x (right), its y (down) and the albedo.

    For evenly spaced lights, the least-squares solution is the mean and the first Fourier coefficient over
    the frames. The assumed elevation is 45°; any other only scales all slopes by the same factor.
    """
    frame_count = stacks.shape[1]
    angles = torch.arange(frame_count, device=stacks.device) * (2 * math.pi / frame_count)
    fourier_basis = torch.stack([angles.cos(), angles.sin()]) * (2 / frame_count)
    slopes = torch.einsum("kn,snhw->skhw", fourier_basis, stacks)
    # A zero slope maps to 127.5, where floating-point noise would round differently in each library.
    slopes = _align_with_image_axes(torch.where(slopes.abs() < 1e-3, 0, slopes))
    normal_z = stacks.mean(1, keepdim=True) + _DARK_OFFSET
    length = (slopes.square().sum(1, keepdim=True) + normal_z.square()).sqrt()
    return torch.cat([127.5 + 127.5 * slopes / length, (length - _DARK_OFFSET).clamp(0, 255)], 1)


def _align_with_image_axes(slopes: Tensor) -> Tensor:
    """Rotate, and if necessary reflect, `slopes` from the lights' axes to the image's axes.

    The files record neither the position of the first light nor the direction of the ring. A specimen is
    convex towards the camera, so the correct alignment makes its normals point away from its centroid.
    """
    u = slopes[:, :1]
    v = slopes[:, 1:]

    def sum_pixels(values: Tensor) -> Tensor:
        return values.sum((2, 3), keepdim=True)

    magnitude = (u.square() + v.square()).sqrt() + 1e-6
    x = torch.arange(u.shape[3], device=u.device)
    y = torch.arange(u.shape[2], device=u.device)[:, None]
    dx = x - sum_pixels(magnitude * x) / sum_pixels(magnitude)
    dy = y - sum_pixels(magnitude * y) / sum_pixels(magnitude)
    v = torch.where(sum_pixels(u * dx) * sum_pixels(v * dy) < sum_pixels(u * dy) * sum_pixels(v * dx), -v, v)
    angle = torch.atan2(sum_pixels(u * dy - v * dx), sum_pixels(u * dx + v * dy))
    return torch.cat([u * angle.cos() - v * angle.sin(), u * angle.sin() + v * angle.cos()], 1)


def render_relit_view(channels: Tensor, views: Tensor, matrices: Tensor) -> Tensor:
    """Return images with the normal transformed by `matrices` in R and G, and the relit surface in B.

    View 0 is lit from above, and the others from up to 45° off the axis. `matrices` (samples, 2, 2) map
    output to input positions, so the slopes transform by the transpose.
    """
    normal_xy = channels[:, :2] / 127.5 - 1
    normal_z = (1 - normal_xy.square().sum(1, keepdim=True)).clamp(min=1e-4).sqrt()
    transformed_xy = (matrices[..., None, None] * normal_xy[:, :, None]).sum(1)
    normals = torch.nn.functional.normalize(torch.cat([transformed_xy, normal_z], 1))
    azimuth = views * _INVERSE_GOLDEN_RATIO * 2 * math.pi
    tilt = (views * math.sqrt(2)).frac() * math.pi / 4
    light = torch.stack([tilt.sin() * azimuth.cos(), tilt.sin() * azimuth.sin(), tilt.cos()], 1)
    shading = (normals * light[..., None, None]).sum(1, keepdim=True).clamp(min=0)
    return torch.cat([127.5 + 127.5 * normals[:, :2], shading * channels[:, 2:]], 1)
