"""A detailed summary of a dataset, as text and as JSON."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from tasks.data.checks import find_duplicates
from tasks.data.dataset import Dataset, load_valid_samples
from tasks.data.description import add_group_source, find_test_problems, format_dataset, list_overlap_notes
from tasks.discovery.containers.staging import restore_paths
from tasks.discovery.layout import Layout
from tasks.discovery.scan import Manifest, list_samples
from tasks.grouping.inference import infer_groups, read_groups
from tasks.runtime.errors import InputError
from tasks.runtime.text import format_list

_FOLD_COUNT = 3  # That of a search. It bounds the size to which near copies may join groups.
_IMAGE_SIZES = (64, 128, 224)  # Image sizes, in px, for which memory use is estimated.
_RESNET18_BYTES = 2 * 11_200_000  # The size of its parameters in half precision.


@dataclass(frozen=True)
class DataSummary:
    """The valid samples of each split, and the problems that would stop a run."""

    problems: list[str]
    manifest: Manifest | None = None
    train: Dataset | None = None  # Only the valid samples.
    test: Dataset | None = None
    overlap_notes: list[str] = field(default_factory=list)

    def format_text(self) -> str:
        """Return the summary as text, with long lists truncated. Requires `train`."""
        assert self.train
        lines = [format_dataset(self.train)]
        encoding = self.train.encoding
        if encoding.bits > 8:
            ranges = (f"{low:g} to {high:g}" for low, high in zip(encoding.low, encoding.high, strict=True))
            lines.append(f"Scale, from black to white: {format_list(ranges, 8)}")
        memory_estimates = (
            f"{_format_bytes(byte_count)} at {size} px"
            for size, byte_count in _estimate_memory_bytes(self.train).items()
        )
        lines.append(f"Memory or disk for the stacks and one colorization: {', '.join(memory_estimates)}")
        lines.append(
            f"Disk: {_format_bytes(_estimate_logit_bytes(self.train))} of logits a member, and "
            f"{_format_bytes(_RESNET18_BYTES)} of weights a trial for a tuned ResNet-18"
        )
        if self.test:
            lines += [
                "",
                "Test split",
                format_dataset(self.test),
                *(f"Note: {note}" for note in self.overlap_notes),
            ]
        return "\n".join(lines)

    def to_json(self) -> dict[str, object]:
        """Return the complete summary as a JSON-serializable dictionary."""
        report: dict[str, object] = {"samples": 0, "classes": {}, "channels": None}
        if train := self.train:
            widths, heights = zip(*train.sizes, strict=True)
            report = _count_samples(train) | train.encoding.model_dump() | {
                "width": {"min": min(widths), "max": max(widths)},
                "height": {"min": min(heights), "max": max(heights)},
                "groups": len(set(train.groups)) if train.groups else None,
                "sources": train.description and train.description.sources,
                "duplicates": [
                    [train.ids[index] for index in indices] for indices in find_duplicates(train.digests)
                ],
                "memory_bytes": _estimate_memory_bytes(train),
                "disk_bytes": {
                    "logits_a_member": _estimate_logit_bytes(train),
                    "resnet18_a_trial": _RESNET18_BYTES,
                },
                "test": self.test and _count_samples(self.test),
                "notes": train.notes + (self.test.notes if self.test else []) + self.overlap_notes,
            }  # fmt: skip
        skipped = self.manifest.diagnostics.skipped if self.manifest else {}
        return report | {
            "skipped": [{"path": path, "reason": reason} for path, reason in skipped.items()],
            "problems": self.problems,
        }


def summarize_data(data: Path, layout: Layout) -> DataSummary:
    """Decode all of `data` and return its summary. Problems are collected instead of raised."""
    summary = _load_summary(data, layout)
    return replace(summary, problems=list(map(restore_paths, summary.problems)))


def _load_summary(data: Path, layout: Layout) -> DataSummary:
    try:
        manifest = list_samples(data, layout)
    except InputError as error:
        return DataSummary([str(error)])
    train, problems = load_valid_samples(manifest, shapes=())
    grouping = None
    grouped_train = train
    if train and not problems:
        grouped_train, grouping = infer_groups(train, _FOLD_COUNT, use_metadata=layout.groups is None)
        grouped_train = add_group_source(grouped_train, grouping.describe())
    test = None
    notes = []
    if train and manifest.test:
        test, test_problems = load_valid_samples(manifest.test, shapes=(), reference_encoding=train.encoding)
        problems += test_problems
    if train and test:
        problems += find_test_problems(train, test)
        test = replace(test, groups=read_groups(grouping, test))
        notes = list_overlap_notes(replace(train, groups=read_groups(grouping, train)), test)
    return DataSummary(problems, manifest, grouped_train, test, notes)


def _count_samples(dataset: Dataset) -> dict[str, object]:
    counts = Counter(dataset.labels)
    return {"samples": len(dataset.ids), "classes": {name: counts[name] for name in dataset.classes}}


def _estimate_memory_bytes(dataset: Dataset) -> dict[int, int]:
    """Return the bytes that the stacks and one colorization need, keyed by image size in px.

    A colorization has three channels: uint8 for 8-bit data, and float16 otherwise.
    """
    bytes_per_value = dataset.encoding.bits // 8
    bytes_per_pixel = dataset.encoding.channels * bytes_per_value + 3 * min(bytes_per_value, 2)
    return {size: len(dataset.ids) * size**2 * bytes_per_pixel for size in _IMAGE_SIZES}


def _estimate_logit_bytes(dataset: Dataset) -> int:
    return 4 * len(dataset.ids) * len(dataset.classes)


def _format_bytes(byte_count: int) -> str:
    """Return `byte_count` with a decimal unit, such as "22.4 MB"."""
    units = ("bytes", "kB", "MB", "GB", "TB", "PB")
    exponent = min((len(str(byte_count)) - 1) // 3, len(units) - 1)
    return f"{byte_count / 1000**exponent:,.{1 if exponent else 0}f} {units[exponent]}"
