"""An undecoded sample, and the diagnostics collected while samples are listed."""

from dataclasses import dataclass, field
from pathlib import Path

# Directory name or table cell → canonical split name.
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True, slots=True)
class Sample:
    id: str
    files: tuple[Path, ...]  # in the order of their frames
    label: str | None = None
    group: str | None = None
    fold: str | None = None  # as written in the label table
    is_test: bool = False  # in the test split
    is_directory: bool = False

    @property
    def display_path(self) -> Path:
        """Return the path that identifies the sample in messages."""
        return self.files[0].parent if self.is_directory else self.files[0]


@dataclass
class Diagnostics:
    """Skipped inputs, notes and problems. Problems are collected so that all are reported together."""

    skipped: dict[str, str] = field(default_factory=dict)  # file, directory or row → reason
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    has_inferred_frames: bool = False  # True if only file names indicate that subdirectories are stacks.
