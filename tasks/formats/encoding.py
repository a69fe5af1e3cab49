"""The pixel encoding of a dataset: the kind of its frames and the linear map of its values to 0..255."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from tasks.formats.pixels import Pixels

type FrameKind = Literal["image", "lights", "channels"]

# An outlier lies outside the trimmed range by more than this multiple of that range's width.
_OUTLIER_DISTANCE = 3


class Encoding(BaseModel):
    """The pixel format and scale of the training data, stored with the run and applied to new data."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    channels: int  # 3 for single images, whether grey or color
    bits: int  # 8, 16, or 32 for floats and wider integers
    kind: FrameKind
    low: tuple[float, ...] = (0.0,)  # The value mapped to 0: one for all frames, or one per channel.
    high: tuple[float, ...] = (255.0,)  # The value mapped to 255.
    # The name of each file of a sample, by which new data is matched. Empty if channels have no names.
    channel_names: tuple[str, ...] = Field(default=(), exclude_if=lambda names: not names)

    def scale_pixels(self, stacks: Pixels) -> NDArray[np.float32]:
        """Return `stacks`, of shape (..., frames, height, width), as float32 in 0..255."""
        scaled = stacks.astype(np.float32)
        if self.bits > 8:
            offset, gain = self.get_offset_and_gain()
            scaled -= offset
            scaled *= gain
            scaled.clip(0, 255, out=scaled)
        return scaled

    def get_offset_and_gain(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the terms of (value − offset) × gain, each of shape (1 or channels, 1, 1)."""
        low, high = np.array([self.low, self.high])[..., None, None]
        return low.astype(np.float32), (255 / (high - low)).astype(np.float32)


def compute_frame_ranges(stack: Pixels) -> NDArray[np.float32]:
    """Return the minimum and maximum of each frame, with shape (frames, 2).

    Only levels that a whole 2 × 2 block reaches count, which excludes hot and dead pixels.
    """
    corners = [stack]
    if min(stack.shape[1:]) > 1:
        corners = [stack[:, 1:, 1:], stack[:, 1:, :-1], stack[:, :-1, 1:], stack[:, :-1, :-1]]
    minima = np.maximum.reduce(corners).min(axis=(1, 2))
    maxima = np.minimum.reduce(corners).max(axis=(1, 2))
    return np.sort(np.stack([minima, maxima], axis=1).astype(np.float32))


def fit_encoding(
    channel_count: int, bits: int, kind: FrameKind, ranges: Sequence[NDArray[np.float32]]
) -> Encoding:
    """Return the encoding whose scale covers all samples except outliers. 8-bit data is not rescaled.

    `ranges` holds the result of `compute_frame_ranges` for each sample.
    """
    if bits == 8:
        return Encoding(channels=channel_count, bits=bits, kind=kind)
    lows, highs = _stack_ranges(ranges, channel_count)
    if kind != "channels":
        lows = lows.min(axis=1, keepdims=True)
        highs = highs.max(axis=1, keepdims=True)

    # One saturated spot must not compress the range of all other samples. With 10 or more samples, about 1 in
    # 100 can be an outlier.
    trim_count = (len(ranges) + 90) // 100
    trimmed_low = np.sort(lows, axis=0)[trim_count]
    trimmed_high = np.sort(highs, axis=0)[-1 - trim_count]
    margin = np.where(trimmed_high > trimmed_low, _OUTLIER_DISTANCE * (trimmed_high - trimmed_low), np.inf)
    low = lows.min(axis=0, where=lows >= trimmed_low - margin, initial=np.inf)
    high = highs.max(axis=0, where=highs <= trimmed_high + margin, initial=-np.inf)
    high = np.where(high > low, high, low + np.maximum(1, abs(low)))
    return Encoding(channels=channel_count, bits=bits, kind=kind, low=low.tolist(), high=high.tolist())


def find_clipped_samples(encoding: Encoding, ranges: Sequence[NDArray[np.float32]]) -> list[int]:
    """Return the indices of the samples that exceed the scale by more than half of its width.

    Such samples are visibly clipped.
    """
    if encoding.bits == 8:
        return []
    lows, highs = _stack_ranges(ranges, encoding.channels)
    low, high = np.array([encoding.low, encoding.high])
    margin = (high - low) / 2
    return list(np.flatnonzero(((lows < low - margin) | (highs > high + margin)).any(axis=1)))


def get_outside_range_mask(encoding: Encoding, stacks: Pixels) -> NDArray[np.bool_]:
    """Return whether each stack is clipped or has too little contrast, with shape (samples,).

    Clipping is defined by `find_clipped_samples`. A stack has too little contrast if every frame spans less
    than one of the 255 levels. 8-bit data has no fitted scale, so its mask is all False.
    """
    mask = np.zeros(len(stacks), bool)
    if encoding.bits > 8:
        mask[find_clipped_samples(encoding, list(map(compute_frame_ranges, stacks)))] = True
        spans = stacks.max(axis=(2, 3)).astype(float) - stacks.min(axis=(2, 3))
        mask |= (spans * encoding.get_offset_and_gain()[1].ravel() < 1).all(axis=1)
    return mask


def _stack_ranges(ranges: Sequence[NDArray[np.float32]], channel_count: int) -> NDArray[np.float64]:
    """Return the minima and maxima, with shape (2, samples, channels).

    The single range of a grey image is repeated for each of the three color channels.
    """
    return np.array(
        [np.broadcast_to(sample_ranges, (channel_count, 2)) for sample_ranges in ranges], float
    ).transpose(2, 0, 1)
