"""The built-in colorizations, which map a stack to a backbone's input.

Each maps (samples, frames, height, width) to (samples, channels, height, width), as floats in 0..255.
The first six are those of Nanni et al. (2023).
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import override

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tasks.colorizations.frame_order import rotate_frame_order, shuffle_frames, take_frames
from tasks.colorizations.hsvpp import enhance_contrast, fuse_hues
from tasks.colorizations.normals import compute_normal_maps, render_relit_view
from tasks.colorizations.views import (
    compute_spectral_cosines,
    crop_foreground,
    locate_foreground,
    normalize_local_contrast,
    select_bands,
    separate_stains,
)
from tasks.formats.encoding import Encoding
from tasks.formats.pixels import Pixels
from tasks.io.spool import concatenate_out_of_core
from tasks.runtime.device import map_in_threads
from tasks.runtime.errors import InputError

CHUNK_VALUE_COUNT = 2**19  # Temporary arrays of this many floats fit in the CPU cache.


def colorize_percentile(stacks: Tensor) -> Tensor:
    ranks = [-(-percent * stacks.shape[1] // 100) - 1 for percent in (10, 50, 90)]
    frames = list(stacks.unbind(1))
    # A sorting network over entire frames is many times faster than one sort per pixel.
    for low, high in _build_sorting_network(len(frames)):
        frames[low], frames[high] = frames[low].minimum(frames[high]), frames[low].maximum(frames[high])
    return torch.stack([frames[rank] for rank in ranks], 1)


def _build_sorting_network(count: int) -> list[tuple[int, int]]:
    """Return the index pairs to compare and swap in Batcher's odd-even merge sort."""
    powers = [2**power for power in range((count - 1).bit_length())]
    return [
        (low, low + gap)
        for run_length in powers
        for gap in reversed(powers[: run_length.bit_length()])
        for start in range(gap % run_length, count - gap, 2 * gap)
        for low in range(start, min(start + gap, count - gap))
        if low // (2 * run_length) == (low + gap) // (2 * run_length)
    ]


def colorize_gaussian(stacks: Tensor) -> Tensor:
    mean = stacks.mean(1, keepdim=True)
    margin = 2 * ((stacks - mean).square().sum(1, keepdim=True) / max(stacks.shape[1] - 1, 1)).sqrt()
    return torch.cat([mean - margin, mean, mean + margin], 1).clamp(0, 255)


def colorize_luma(stacks: Tensor) -> Tensor:
    mean = stacks.mean(1)
    return torch.stack([0.299 * mean, 0.587 * mean, 0.114 * mean], 1)


def colorize_means(stacks: Tensor) -> Tensor:
    # A zero pixel gives infinite intermediates, and so the correct geometric and harmonic mean of zero.
    return torch.stack([stacks.log().mean(1).exp(), stacks.mean(1), 1 / stacks.reciprocal().mean(1)], 1)


def colorize_hsvpp(stacks: Tensor) -> Tensor:
    return enhance_contrast(fuse_hues(stacks).float())


def _identity(stacks: Tensor, *_: Tensor) -> Tensor:
    return stacks


def _select_frame(channels: Tensor, views: Tensor, _: Tensor) -> Tensor:
    return take_frames(channels, views[:, None]).expand(-1, 3, -1, -1)


def _select_frame_triple(channels: Tensor, views: Tensor, _: Tensor) -> Tensor:
    """Return three pseudo-random frames for each view, which are distinct if there are at least three."""
    frame_count = channels.shape[1]
    view_hash = (views + 1) * 2654435761 % 4294967291
    second_offset = 1 + view_hash // frame_count % max(frame_count - 1, 1)
    third_offset = 1 + view_hash // frame_count**2 % max(frame_count - 2, 1)
    offsets = torch.stack([0 * view_hash, second_offset, third_offset + (third_offset >= second_offset)], 1)
    return take_frames(channels, (view_hash[:, None] + offsets) % frame_count)


@dataclass(frozen=True)
class Colorization:
    """`colorize` runs once per sample. `show` runs on each batch and renders one view of its result."""

    colorize: Callable[[Tensor], Tensor] = _identity
    show: Callable[[Tensor, Tensor, Tensor], Tensor] = _identity
    test_views: int = 1
    view_per_frame: bool = False  # Whether each epoch, and inference, use every frame as a view.
    ordered: bool = True  # Whether the order of the frames matters.
    locate: Callable[[Tensor], Tensor] | None = None  # The affine matrices of a `colorize` that moves pixels.


class _ColorizationTable(dict[str, Colorization]):
    """Also has, without listing them, `bands_I` and `bands_I_J_K` for any band numbers from 1."""

    @override
    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or bool(re.fullmatch(r"bands(_[1-9]\d*|(_[1-9]\d*){3})", str(name)))

    def __missing__(self, name: str) -> Colorization:
        if name not in self:
            raise KeyError(name)
        return Colorization(partial(select_bands, tuple(int(number) - 1 for number in name.split("_")[1:])))


COLORIZATIONS = _ColorizationTable(
    {
        "percentile": Colorization(colorize_percentile, ordered=False),
        "gaussian": Colorization(colorize_gaussian, ordered=False),
        "luma": Colorization(colorize_luma, ordered=False),
        "means": Colorization(colorize_means, ordered=False),
        "hsvpp": Colorization(colorize_hsvpp),
        "grayset": Colorization(show=_select_frame, view_per_frame=True),
        "hsvpp_shuffled": Colorization(lambda stacks: colorize_hsvpp(shuffle_frames(stacks)), ordered=False),
        "normals": Colorization(compute_normal_maps, render_relit_view),
        "triples": Colorization(show=_select_frame_triple, test_views=4),
        "channels": Colorization(),
        "rgb": Colorization(),
        "local_contrast": Colorization(normalize_local_contrast),
        "foreground": Colorization(crop_foreground, locate=locate_foreground),
        "spectral_cosines": Colorization(compute_spectral_cosines),
        "stain_separation": Colorization(separate_stains),
    }
)
RGB_COLORIZATIONS = "rgb", "stain_separation"  # These need three channels.
BUILTIN_COLORIZATIONS = tuple(COLORIZATIONS)
# By the encoding's kind. `percentile` sorts the frames, which would discard the identity of channels.
DEFAULT_COLORIZATIONS = {"image": "rgb", "lights": "percentile", "channels": "channels"}


def check_colorization(name: str, frame_count: int) -> None:
    if name not in COLORIZATIONS:
        raise InputError(f"Unknown colorization {name!r}. Choose from {', '.join(COLORIZATIONS)}.")
    if name in RGB_COLORIZATIONS and frame_count != 3:
        raise InputError(
            f"The colorization {name!r} requires 3 channels, but these samples have {frame_count}. "
            "Use 'channels', which accepts any number."
        )
    stacks = torch.linspace(0, 255, 2 * frame_count * 16**2).view(2, frame_count, 16, 16)
    try:
        shape = tuple(COLORIZATIONS[name].colorize(stacks).shape)
    except Exception as error:  # A plug-in can raise any type.
        raise InputError(f"The colorization {name!r} fails on {frame_count} frames: {error}") from error
    if shape[:1] + shape[2:] != (2, 16, 16):
        raise InputError(
            f"The colorization {name!r} maps the shape {tuple(stacks.shape)} to {shape}; "
            "expected (samples, planes, height, width)."
        )


def list_single_image_colorizations(frame_count: int) -> list[str]:
    """Return the names of the colorizations that produce a single RGB image from a stack."""
    excluded = {"grayset", "triples", "channels"}
    if frame_count != 3:
        excluded |= {*RGB_COLORIZATIONS, "local_contrast", "foreground"}
    return [name for name in BUILTIN_COLORIZATIONS if name not in excluded]


def apply_colorization(name: str, stacks: Tensor, lights: bool) -> Tensor:
    colorization = COLORIZATIONS[name]
    return colorization.colorize(rotate_frame_order(stacks) if lights and colorization.ordered else stacks)


def render_first_view(name: str, stacks: NDArray[np.float32], lights: bool) -> NDArray[np.float32]:
    """Return view 0 of each stack, without any geometric transform."""
    channels = apply_colorization(name, torch.from_numpy(stacks), lights)
    views = torch.zeros(len(channels), dtype=torch.long)
    matrices = torch.eye(2).expand(len(channels), 2, 2)
    return COLORIZATIONS[name].show(channels, views, matrices).numpy()


def quantize_channels(channels: Tensor, encoding: Encoding) -> Tensor:
    """Return `channels` as uint8 for 8-bit data, and as float16 for a higher bit depth."""
    return channels.round().clamp(0, 255).byte() if encoding.bits == 8 else channels.half()


def count_planes(name: str, encoding: Encoding) -> int:
    """Return the number of planes of a colorized sample."""
    return int(colorize_dataset(name, np.zeros((1, encoding.channels, 16, 16), np.uint8), encoding).shape[1])


def colorize_dataset(name: str, stacks: Pixels, encoding: Encoding) -> NDArray[np.generic]:
    """Return the colorized and quantized stacks, which are the input of training and prediction."""

    def colorize_chunk(rows: slice) -> NDArray[np.generic]:
        channels = apply_colorization(
            name, torch.from_numpy(encoding.scale_pixels(stacks[rows])), encoding.kind == "lights"
        )
        return quantize_channels(channels, encoding).numpy()

    chunk_size = max(1, CHUNK_VALUE_COUNT // stacks[0].size)
    chunks = (slice(row, row + chunk_size) for row in range(0, len(stacks), chunk_size))
    return concatenate_out_of_core(map_in_threads(colorize_chunk, chunks), len(stacks))
