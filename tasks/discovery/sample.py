"""An undecoded sample, and the state of one listing of samples."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tasks.discovery.layout import Description, Layout
from tasks.formats.encoding import Encoding
from tasks.formats.memory import MemoryImage

UNLABELLED_REASON = "no label"


@dataclass(frozen=True, slots=True)
class Sample:
    id: str
    files: tuple[Path, ...]  # in the order of their frames
    label: str | None = None
    group: str | None = None
    fold: str | None = None  # as written in the label table
    split: str | None = None  # as written in the path or the label table
    is_directory: bool = False
    is_series: bool = False  # The files are DICOM slices, in order of position.
    channels: tuple[str, ...] = ()  # The table column of each file, if there are several.
    cells: Mapping[str, str] | None = field(default=None, compare=False)  # The row of the label table.
    image: MemoryImage | None = None  # Replaces `files` for an array.

    @property
    def display_path(self) -> Path:
        """Return the path that identifies the sample in messages."""
        if self.image:
            return Path(str(self.image))
        return self.files[0].parent if self.is_directory else self.files[0]


@dataclass
class Diagnostics:
    """Skipped inputs, notes and problems. Problems are collected so that all are reported together."""

    skipped: dict[str, str] = field(default_factory=dict)  # file, directory or row → reason
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    has_inferred_frames: bool = False  # True if only file names indicate that subdirectories are stacks.


@dataclass(frozen=True)
class Listing:
    """The inputs of one listing, and the diagnostics and the description that it fills in."""

    layout: Layout
    labelled: bool = True
    encoding: Encoding | None = None  # Of the run, for test data and prediction.
    training: Description = field(default_factory=Description)  # Its columns apply if they exist.
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    description: Description = field(default_factory=Description)

    @property
    def is_training(self) -> bool:
        return self.labelled and self.encoding is None
