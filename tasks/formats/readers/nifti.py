"""Reading NIfTI-1 and NIfTI-2 volumes."""

import math
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from nibabel.loadsave import load
from nibabel.nifti1 import Nifti1Image

from tasks.formats.pixels import OpenImage, Pixels, normalize_physical_values


@contextmanager
def open_file(path: Path) -> Generator[OpenImage]:
    """Yield the undecoded volume. Its first axis is the width, its second the height, and the rest frames."""
    volume = load(path, mmap=False)
    if not isinstance(volume, Nifti1Image):  # The base class of Nifti2Image too.
        raise ValueError("it contains surface data, not a volume")
    # A single slice may be stored along any axis.
    shape = [size for size in volume.shape if size != 1]
    width, height, *frame_sizes = shape + [1] * (2 - len(shape))

    def decode() -> Pixels:
        values = np.asarray(volume.dataobj).T.reshape(-1, 1, height, width)
        if values.dtype.names:
            return np.concatenate([values[color] for color in "RGB"], axis=1)
        return normalize_physical_values(values)

    yield OpenImage(math.prod(frame_sizes), height, width, decode)
