"""The options that overrule how data is read, and the description of how it was read."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, field_validator

type _Repeatable = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value or ())
]


class Layout(BaseModel):
    """The layout options. A field that is None is inferred from the files."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    labels: str | None = None
    groups: str | None = None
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

    @field_validator("groups")
    @classmethod
    def _normalize_none(cls, value: str | None) -> str | None:
        """Return '' for "none". Both turn off the inference of groups from names and columns."""
        return "" if value == "none" else value


class Description(BaseModel):
    """How the data was read. `check` prints it, a run stores it, and new data is read alike."""

    sources: dict[str, str] = {}  # files, labels, groups, folds, splits or channels → a noun phrase
    path_column: str | None = None  # Unless it is a single inferred one, which new data infers again.
    label_column: str | None = None
    group_column: str | None = None
    where: tuple[str, ...] = ()
    has_inner_table: bool = False  # True if the label table was found inside a directory or archive.

    def format_text(self) -> str:
        return "; ".join(f"{part} from {source}" for part, source in self.sources.items())
