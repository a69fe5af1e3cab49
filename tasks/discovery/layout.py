"""User options that describe a data layout that cannot be inferred."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator


class Layout(BaseModel):
    """The layout options. A field that is None is inferred from the files."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    groups: str | None = None
    frames: Literal["lights", "channels"] | None = None
    stack: str | None = None
    subfolders: Literal["frames", "images"] | None = None
    images: Path | None = None
    path_column: str | None = None
    label_column: str | None = None
    # Omitted from run.json if empty, so that earlier versions can read the file.
    exclude: tuple[str, ...] = Field(default=(), exclude_if=lambda patterns: not patterns)

    @field_validator("groups")
    @classmethod
    def _normalize_none(cls, value: str | None) -> str | None:
        """Return '' for "none". Both turn off the inference of groups from names and columns."""
        return "" if value == "none" else value

    @field_validator("exclude", mode="before")
    @classmethod
    def _wrap_single_pattern(cls, value: object) -> object:
        return (value,) if isinstance(value, str) else value
