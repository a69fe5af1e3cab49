"""Reading Leica LIF files."""

from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from liffile import LifFile

from tasks.formats.axes import check_image_count, open_named_array
from tasks.formats.pixels import OpenImage


@contextmanager
def open_file(path: Path) -> Generator[OpenImage]:
    """Yield the undecoded image of a file with one series. The tiles of a mosaic count as series."""
    with LifFile(path) as file:
        check_image_count(path, sum(image.sizes.get("M", 1) for image in file.images))
        yield open_named_array(file.images[0].sizes, file.images[0].asarray)
