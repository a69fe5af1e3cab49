"""A dataset as text, and how test data relates to training data."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

from tasks.data.color_mode import find_color_problems, format_color_mismatches
from tasks.data.dataset import Dataset
from tasks.discovery.layout import Description
from tasks.runtime.text import format_count, format_list, get_natural_sort_key


def format_dataset(dataset: Dataset) -> str:
    """Return a short description of the samples, the skipped files and the notes."""
    encoding = dataset.encoding
    counts = Counter(dataset.labels)
    description = "images" if encoding.kind == "image" else f"stacks of {encoding.channels} {encoding.kind}"
    sides = sorted(map(max, dataset.sizes))
    size = (
        f"{sides[0]} px"
        if sides[0] == sides[-1]
        else f"{sides[0]} to {sides[-1]} px (median {statistics.median_low(sides)})"
    )
    groups = format_count(len(set(dataset.groups)), "group") if dataset.groups else "no groups"
    classes = format_list((f"{name} {counts[name]:,}" for name in dataset.classes), 20)
    lines = [
        f"{format_count(len(dataset.ids), 'sample')}: {encoding.bits}-bit {description}, {size}, {groups}",
        f"{format_count(len(dataset.classes), 'class')}: {classes}",
    ]
    if dataset.description and dataset.description.sources:
        lines += _format_sources(dataset.description)
    return "\n".join(lines + format_skipped(dataset.skipped) + [f"Note: {note}" for note in dataset.notes])


def _format_sources(description: Description) -> list[str]:
    """Return one line for each part of the data, with its source."""
    defaults = dict.fromkeys(("files", "labels", "groups", "splits"), "none")
    sources = defaults | {"channels": "the stored order"} | description.sources
    if description.where:
        sources["files"] += f", where {', '.join(description.where)}"
    return [f"  {f'{part}:':<10}{source}" for part, source in sources.items()]


def add_group_source(dataset: Dataset, source: str) -> Dataset:
    """Return `dataset` with `source` in its description, if its groups were inferred after the listing."""
    if not (source and dataset.groups and dataset.description):
        return dataset
    sources = {"groups": source} | dataset.description.sources
    return replace(dataset, description=dataset.description.model_copy(update={"sources": sources}))


def format_skipped(skipped: Mapping[str, str]) -> list[str]:
    """Return one line for each reason in `skipped`, which maps a path to the reason it was skipped."""
    paths_by_reason = defaultdict(list)
    for path, reason in skipped.items():
        paths_by_reason[reason].append(path)
    return [
        f"Skipped {len(paths):,} ({reason}): {format_list(paths, 2)}"
        for reason, paths in paths_by_reason.items()
    ]


def find_test_problems(train: Dataset, test: Dataset) -> list[str]:
    """Return the reasons why a run on `train` cannot be scored on `test`."""
    problems = find_color_problems(train.color_mode, test.color_modes, test.ids)
    if unknown_classes := [name for name in test.classes if name not in train.classes]:
        problems.append(
            f"The test data has classes that the training data lacks: {format_list(unknown_classes)}. "
            "Rename or remove them."
        )
    return problems


def list_overlap_notes(train: Dataset, test: Dataset) -> list[str]:
    """Return notes on how the test data relates to the training data, where that affects the score."""
    train_id_by_digest = dict(zip(train.digests, train.ids, strict=True))
    notes = format_color_mismatches(train.color_mode, test.color_modes, test.ids)
    if duplicates := [
        f"{test_id} = {train_id_by_digest[digest]}"
        for test_id, digest in zip(test.ids, test.digests, strict=True)
        if digest in train_id_by_digest
    ]:
        notes.append(
            f"Test images identical to training images ({len(duplicates):,}) are not scored: "
            f"{format_list(duplicates)}."
        )
    if shared_groups := sorted(set(train.groups or ()) & set(test.groups or ()), key=get_natural_sort_key):
        notes.append(
            f"Groups in both training and test data ({len(shared_groups):,}) are left out of the test "
            f"score: {format_list(shared_groups)}."
        )
    return notes
