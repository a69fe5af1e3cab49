"""An undecoded sample, and the state of one listing of samples."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tasks.discovery.layout import Description, Layout
from tasks.formats.encoding import Encoding
from tasks.formats.memory import MemoryImage

EXCLUDED_REASON = "matches --exclude"
UNLABELLED_REASON = "no label"


@dataclass(frozen=True, slots=True)
class Sample:
    id: str
    files: tuple[Path, ...]  # in the order of their frames
    label: str | None = None
    group: str | None = None
    fold: str | None = None  # as written in the sheet
    split: str | None = None  # as written in the path or the sheet
    levels: tuple[str, ...] = field(default=(), compare=False)  # Its directories, other than the split's.
    is_directory: bool = False
    is_series: bool = False  # The files are DICOM slices, in order of position.
    channels: tuple[str, ...] = ()  # The sheet's column of each file, if there are several.
    cells: Mapping[str, str] = field(default_factory=dict, compare=False)  # The whole row of the sheet.
    image: MemoryImage | None = None  # Replaces `files` for an array.

    @property
    def parent_id(self) -> str:
        """Return the directory part of the id, which is "" at the root."""
        return self.id.rpartition("/")[0]

    @property
    def display_path(self) -> Path:
        """Return the path that identifies the sample in messages."""
        if self.image:
            return Path(str(self.image))
        return self.files[0].parent if self.is_directory else self.files[0]


def group_samples[K](samples: Iterable[Sample], get_key: Callable[[Sample], K]) -> dict[K, list[Sample]]:
    samples_by_key = defaultdict(list)
    for sample in samples:
        samples_by_key[get_key(sample)].append(sample)
    return samples_by_key


def select_probes[T](items: Sequence[T]) -> Sequence[T]:
    """Return a few evenly spaced items, for a test that would be slow on all."""
    return items[:: max(1, len(items) // 7)]


@dataclass(kw_only=True)
class Diagnostics:
    """Skipped inputs, notes and problems. Problems are collected so that all are reported together."""

    skipped: dict[str, str] = field(default_factory=dict)  # file, directory or row → reason
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    has_inferred_frames: bool = False  # True if only file names indicate that subdirectories are stacks.

    def skip_samples(self, samples: Iterable[Sample], reason: str) -> None:
        for sample in samples:
            self.skipped.setdefault(str(sample.display_path), reason)


@dataclass
class Listing(Diagnostics):
    """The inputs of one listing, and the diagnostics and the description that it fills in."""

    layout: Layout
    labelled: bool = True
    encoding: Encoding | None = None  # Of the run, for test data and prediction.
    stored_encoding: Encoding | None = None  # Of the run that training data continues.
    training: Description = field(default_factory=Description)  # Its columns apply if they exist.
    description: Description = field(default_factory=Description)

    @property
    def is_training(self) -> bool:
        return self.labelled and self.encoding is None
