"""Samples and heat maps as pictures for a person to look at."""

import io
import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tasks.colorizations.builtin import DEFAULT_COLORIZATIONS, render_first_view
from tasks.formats.encoding import Encoding

_MAX_PLANES = 16
_HEAT_COLORS = np.array([(120, 0, 110), (230, 60, 30), (255, 230, 40)])  # From low to high evidence.
_MAX_OPACITY = 0.75


def render_planes(stacks: NDArray[np.float32], encoding: Encoding) -> NDArray[np.float32]:
    """Return scaled stacks in the default colorization: (samples, planes, size, size), in 0..255."""
    name = DEFAULT_COLORIZATIONS[encoding.kind]
    planes = render_first_view(name, stacks, encoding.kind == "lights")
    if name == "channels" or encoding.bits > 8:
        # The run's scale extends to the brightest pixel in the data, which renders a stain nearly black.
        axes = (0, 2, 3) if name == "channels" else None
        low, high = np.quantile(planes[..., ::2, ::2], [0.001, 0.999], axis=axes, keepdims=True)
        planes = (planes - low) * (255 / np.maximum(high - low, 1))
    return planes


def convert_to_image(planes: NDArray[np.floating], *, is_rgb: bool) -> Image.Image:
    """Return planes (planes, height, width) as one image. Unless they are RGB, they are tiled in grey."""
    pixels = planes.clip(0, 255).round().astype(np.uint8)
    if is_rgb and len(pixels) == 3:
        return Image.fromarray(pixels.transpose(1, 2, 0))
    pixels = pixels[:_MAX_PLANES]
    row_count = math.ceil(len(pixels) / 4)
    column_count = math.ceil(len(pixels) / row_count)
    tiles = np.pad(pixels, [(0, row_count * column_count - len(pixels)), (0, 1), (0, 1)], constant_values=255)
    return Image.fromarray(np.block([list(row) for row in np.split(tiles, row_count)])[:-1, :-1])


def overlay_heat_map(planes: NDArray[np.floating], heat_map: NDArray[np.floating]) -> Image.Image:
    """Return the mean of `planes` in grey, coloured where heat_map (height, width), in 0..1, is high."""
    positions = np.linspace(0, 1, len(_HEAT_COLORS))
    colors = np.stack([np.interp(heat_map, positions, values) for values in _HEAT_COLORS.T])
    opacity = _MAX_OPACITY * heat_map
    return convert_to_image((1 - opacity) * planes.clip(0, 255).mean(axis=0) + opacity * colors, is_rgb=True)


def encode_image(image: Image.Image, image_format: str = "png") -> bytes:
    content = io.BytesIO()
    image.save(content, image_format, compress_level=1, quality=88)
    return content.getvalue()
