"""Frame orders for a ring of lights that depend only on the pixel values.

The first light of a recording often correlates with the class, so no result may depend on it.
"""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_HASH_MODULUS = 2**31 - 1


@cache
def _get_hash_coefficients(count: int) -> NDArray[np.float64]:
    """Return `count` fixed pseudo-random integers below 2¹⁵, which correlate with no image pattern."""
    return ((np.arange(1, count + 1) * 48271 % _HASH_MODULUS) ** 2 % _HASH_MODULUS % 32749 + 1).astype(
        np.float64
    )


def _compute_frame_hashes(stacks: Tensor) -> Tensor:
    """Return integer hashes (samples, frames). Integer sums below 2⁵³ are exact, and so reproducible."""
    pixels = (stacks.flatten(2) * 16).round_().double()
    return (
        (pixels @ torch.from_numpy(_get_hash_coefficients(pixels.shape[2]))).long()
        % _HASH_MODULUS
        * 48271
        % _HASH_MODULUS
    )


def take_frames(stacks: Tensor, frame_indices: Tensor) -> Tensor:
    """Return the frames of `stacks` (samples, N, height, width) at `frame_indices` (samples, k)."""
    flat_indices = (
        frame_indices + stacks.shape[1] * torch.arange(stacks.shape[0], device=stacks.device)[:, None]
    )
    return torch.unflatten(
        stacks.flatten(0, 1).index_select(0, flat_indices.flatten()), 0, frame_indices.shape
    )


def rotate_frame_order(stacks: Tensor) -> Tensor:
    """Rotate each stack to start at a pseudo-random frame, which is independent of the original start."""
    frame_count = stacks.shape[1]
    offsets = torch.arange(frame_count, device=stacks.device)
    rotations = (offsets[:, None] + offsets) % frame_count
    # Each key hashes an entire rotation rather than one frame, so the file order never breaks a tie.
    keys = (
        _compute_frame_hashes(stacks)[:, rotations]
        * torch.from_numpy(_get_hash_coefficients(frame_count)).long()
    ).sum(2) % _HASH_MODULUS
    return take_frames(stacks, rotations[keys.argmax(1)])


def shuffle_frames(stacks: Tensor) -> Tensor:
    """Return the frames in a pseudo-random order, which is independent of the original order."""
    return take_frames(stacks, _compute_frame_hashes(stacks).argsort(1))
