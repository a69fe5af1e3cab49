"""Images that are in memory: arrays and Pillow images, converted as their files would be decoded."""

from dataclasses import dataclass

import numpy as np

from tasks.formats.limits import check_dimensions
from tasks.formats.pixels import Pixels
from tasks.formats.readers.npy import arrange_frames
from tasks.runtime.errors import InputError


@dataclass(frozen=True, eq=False)
class MemoryImage:
    index: int  # In the caller's list of samples.
    frames: Pixels  # (frames, 1 or 3 color channels, height, width); a view of the caller's array

    def __str__(self) -> str:
        return f"Sample {self.index}"


def convert_to_image(sample: object, index: int) -> MemoryImage:
    """Return the frames of an array or a Pillow image, or raise an InputError that names `index`."""
    from PIL import Image

    from tasks.formats.readers.pillow import decode_pillow_image

    name = f"Sample {index}"
    if isinstance(sample, Image.Image):
        try:
            frames = decode_pillow_image(sample)
        except Exception as error:  # The image may be closed, or its file damaged.
            raise InputError(f"{name} cannot be read: {error!r}. Open it again, or pass its path.") from None
    else:
        try:
            values = np.asarray(sample)
        except ValueError:  # Rows of unequal length.
            values = np.empty(0)
        if values.dtype.kind not in "buif" or values.ndim not in (2, 3) or not values.size:
            raise InputError(
                f"{name} is not a numeric array with the shape (height, width), (height, width, 3) "
                "or (frames, height, width). For files, pass only paths."
            )
        frames = arrange_frames(values, name)
    check_dimensions(name, len(frames), *frames.shape[2:])
    return MemoryImage(index, frames)
