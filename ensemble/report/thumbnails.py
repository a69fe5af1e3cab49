"""pictures.parquet: the report's thumbnails, stored so that it can be regenerated without the data."""

from pathlib import Path
from typing import Literal, NamedTuple

import pyarrow as pa

from ensemble.artifacts.paths import THUMBNAILS_FILE
from tasks.io.parquet import read_parquet, write_parquet


class Thumbnail(NamedTuple):
    # A likely label error, a sample in one colorization, a typical sample of a class, or a heat map.
    role: Literal["suspect", "example", "class", "evidence"]
    sample: str
    subject: str  # The colorization of the first two roles, and the class of the others.
    image: bytes  # PNG or JPEG


def write_thumbnail_table(directory: Path, thumbnails: list[Thumbnail]) -> None:
    columns = {name: [getattr(thumbnail, name) for thumbnail in thumbnails] for name in Thumbnail._fields}
    write_parquet(directory / THUMBNAILS_FILE, pa.table(columns))


def read_thumbnail_table(directory: Path) -> list[Thumbnail]:
    if not (directory / THUMBNAILS_FILE).is_file():
        return []
    # By position, because format 1 names the last two columns "colorization" and "png".
    return [Thumbnail(*row.values()) for row in read_parquet(directory / THUMBNAILS_FILE).to_pylist()]
