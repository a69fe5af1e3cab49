"""The options that overrule how data is read, and the description of how it was read."""

import glob
import re
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict

from tasks.runtime.text import normalize_unicode

type _Repeatable = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value or ())
]


class Layout(BaseModel):
    """The layout options. A field that is None is inferred from the files."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    labels: str | None = None
    # Both "" and "none" turn off the inference of groups from names and columns.
    groups: Annotated[str | None, AfterValidator(lambda value: "" if value == "none" else value)] = None
    test_split: str | None = None
    frames: Literal["lights", "channels"] | None = None
    channels: str | None = None
    stack: str | None = None
    subfolders: Literal["frames", "images"] | None = None
    images: Path | None = None
    path_column: str | None = None
    label_column: str | None = None
    where: _Repeatable = ()
    exclude: _Repeatable = ()

    def is_excluded(self, path: str) -> bool:
        """Return whether the relative `path`, or a directory that contains it, matches --exclude."""
        return any(_compile_glob(pattern).match(f"{path}/") for pattern in self.exclude)


@cache
def _compile_glob(pattern: str) -> re.Pattern[str]:
    """Return an expression that matches at any depth, unless `pattern` starts with "/" or "./"."""
    text = normalize_unicode(pattern).replace("\\", "/").rstrip("/")
    text = text.partition("/")[2] if text.startswith(("/", "./")) else f"**/{text}"
    return re.compile(glob.translate(f"{text}/**", recursive=True, include_hidden=True, seps="/"))


class Description(BaseModel):
    """How the data was read. `check` prints it, a run stores it, and new data is read alike."""

    sources: dict[str, str] = {}  # files, labels, groups, folds, splits or channels → a noun phrase
    path_column: str | None = None  # Unless it is a single inferred one, which new data infers again.
    label_column: str | None = None
    group_column: str | None = None
    split_column: str | None = None
    where: tuple[str, ...] = ()
    has_inner_sheet: bool = False  # True if the sheet was found inside a directory or archive.
