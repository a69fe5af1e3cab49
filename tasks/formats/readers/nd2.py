"""Reading Nikon ND2 files."""

from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from nd2 import ND2File

from tasks.formats.axes import check_image_count, open_named_array
from tasks.formats.pixels import OpenImage


@contextmanager
def open_file(path: Path) -> Generator[OpenImage]:
    """Yield the undecoded image of a file with one stage position."""
    with ND2File(path) as file:
        check_image_count(path, file.sizes.get("P", 1))
        # Colors are stored as blue, green, red, and the library keeps that order. Legacy files are JPEG 2000.
        step = -1 if file.sizes.get("S") == 3 and not file.is_legacy else 1
        # The copy outlives the file's memory map.
        yield open_named_array(file.sizes, lambda: np.array(file.asarray()[..., ::step]))
