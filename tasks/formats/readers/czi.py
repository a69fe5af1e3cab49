"""Reading Zeiss CZI files."""

from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from czifile import CziFile

from tasks.formats.axes import check_image_count, open_named_array
from tasks.formats.pixels import OpenImage
from tasks.runtime.errors import InputError


@contextmanager
def open_file(path: Path) -> Generator[OpenImage]:
    """Yield the undecoded scene at full resolution, with its tiles stitched."""
    with CziFile(path) as file:
        check_image_count(path, len(file.scenes))
        [scene] = file.scenes.values()
        # czifile would convert all channels to the type of the first.
        if len({entry.pixel_type for entry in scene.directory_entries}) > 1:
            raise InputError(f"{path} has channels of different pixel types. Export them with one type.")
        sizes = dict(scene.sizes)
        if sizes.get("S") == 4:  # RGB and an unused alpha channel
            yield open_named_array(sizes | {"S": 3}, lambda: scene.asarray(maxworkers=1)[..., :3])
        else:
            yield open_named_array(sizes, lambda: scene.asarray(maxworkers=1))
