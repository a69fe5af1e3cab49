"""Labels from a pattern, and groups from an option, a column of sources or a directory."""

import re
import statistics
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from tasks.discovery.sample import Listing, Sample
from tasks.io.tables import normalize_header
from tasks.runtime.text import compile_pattern, find_majority, format_count, format_list, get_first_capture

_MIN_SOURCE_COUNT = 5
_MIN_SOURCES_PER_CLASS = 2
# Each kind of source can contain the later ones, whose numbers may start again in it.
_SOURCES = (
    *("group", "patient", "subject", "participant", "donor", "animal", "mouse", "individual"),
    *("case", "lesion", "scan", "video", "slide", "plate", "well"),
)
_SOURCE_PATTERN = re.compile(f"({'|'.join(_SOURCES)})(?:id|uid|no|nr|num|number|name|code|barcode)?")
_PLACEHOLDER_PATTERN = re.compile(r"(?i)anon(?:ym\w*)?|unknown|none|null|nan|#?n/?a|no ?id|x{3,}|\W*")


def get_source_rank(header: str) -> int | None:
    """Return the index in `_SOURCES` of the source that a column names, if it names one."""
    match = _SOURCE_PATTERN.fullmatch(normalize_header(header))
    return _SOURCES.index(match[1]) if match else None


def clear_placeholders(sources: Sequence[str | None], labels: Sequence[Hashable]) -> list[str | None]:
    """Return `sources` with None for each value that stands for an unknown source.

    That is a word such as "Anonymous" or "N/A", or a value that most samples of several classes have.
    """
    placeholders = {source for source in set(sources) if _PLACEHOLDER_PATTERN.fullmatch(source or "")}
    if majority := find_majority(sources):
        counts = Counter(label for source, label in zip(sources, labels, strict=True) if source == majority)
        if sum(2 * counts[label] > count for label, count in Counter(labels).items()) > 1:
            placeholders.add(majority)
    return [None if source in placeholders else source for source in sources]


def can_group_by(sources: Sequence[str | None], labels: Sequence[Hashable]) -> bool:
    """Return whether `sources` repeat, and do not merely spell the class. An empty value is unknown."""
    known_pairs = [(source, label) for source, label in zip(sources, labels, strict=True) if source]
    if not _MIN_SOURCE_COUNT <= len({source for source, _ in known_pairs}) < len(known_pairs):
        return False
    source_counts = Counter(label for _, label in set(known_pairs))
    return statistics.median_low(source_counts[label] for _, label in known_pairs) >= _MIN_SOURCES_PER_CLASS


def find_named_column(headers: Iterable[str], option: str | None) -> str | None:
    """Return the header that a REGEX|COLUMN option spells, in any case."""
    return next((name for name in headers if option and name.casefold() == option.strip().casefold()), None)


def _gather_columns(samples: Sequence[Sample]) -> dict[str, list[str | None]]:
    headers = dict.fromkeys(name for sample in samples for name in sample.cells)
    return {name: [sample.cells.get(name) or None for sample in samples] for name in headers}


def capture_values(samples: list[Sample], option: str, text: str) -> tuple[list[str | None], str, list[str]]:
    """Return each sample's value for a REGEX|COLUMN option, the source, and a problem if one is missing."""
    if column := find_named_column(columns := _gather_columns(samples), text):
        values = columns[column]
        source = f"the column {column}"
    else:
        pattern = compile_pattern(option, text)
        values = [get_first_capture(pattern.search(sample.id)) for sample in samples]
        source = f"the pattern '{text}'"
    ids = [sample.id for sample, value in zip(samples, values, strict=True) if value is None]
    cause = "is a column with empty cells for" if column else "is no column of a sheet, and does not match"
    problem = f"{option} '{text}' {cause} {format_count(len(ids), 'id')}: {format_list(ids)}."
    return values, source, [f"{problem} Correct it, or omit them with --exclude."] if ids else []


def assign_labels(samples: list[Sample], listing: Listing) -> list[Sample]:
    """Return `samples` with the labels of a --labels pattern. The patient in PATIENT/CLASS is the group."""
    if not (text := listing.layout.labels) or listing.description.label_column:
        return samples
    labels, listing.description.sources["labels"], problems = capture_values(samples, "--labels", text)
    listing.problems += problems if listing.labelled else []
    labelled_samples = []
    for sample, label in zip(samples, labels, strict=True):
        if match := compile_pattern("--labels", text).search(sample.id):
            directory = f"//{sample.id[: match.start(match.lastindex or 0)]}".split("/")[-2]
            labelled_samples.append(replace(sample, label=label, group=sample.group or directory or None))
        elif not listing.labelled:
            labelled_samples.append(replace(sample, label=None))
    return labelled_samples


def assign_groups(samples: list[Sample], listing: Listing) -> list[Sample]:
    """Return `samples` with their groups. On entry, `Sample.group` is a directory that may be a source."""
    option = listing.layout.groups if listing.labelled else None
    groups: Sequence[str | None] = [None] * len(samples)
    if option:
        groups, source, problems = capture_values(samples, "--groups", option)
        # Test groups only reveal an overlap, so they may be incomplete.
        listing.problems += problems if listing.is_training else []
    is_inferred = option is None or (option and not listing.is_training and not any(groups))
    if is_inferred and (inferred := _infer_sources(samples, listing)):
        column, groups = inferred
        listing.description.group_column = column or None
        source = f"the column {column}" if column else "the directories"
    if any(groups):  # A sample of unknown source is a group of its own.
        listing.description.sources["groups"] = source
        groups = [group or sample.id for sample, group in zip(samples, groups, strict=True)]
    pairs = zip(samples, groups, strict=True)
    return [sample if sample.group == group else replace(sample, group=group) for sample, group in pairs]


def _infer_sources(samples: list[Sample], listing: Listing) -> tuple[str, list[str | None]] | None:
    """Return the column ("" for directories) of the highest rank that can give groups, and its values.

    A later column replaces it if it contains each of its groups, as a plate of whole patients does.
    """
    columns = _gather_columns(samples)
    ranks = {name: rank for name in columns if (rank := get_source_rank(name)) is not None}
    ranks.pop(listing.description.label_column or "", None)
    names = sorted(ranks, key=ranks.__getitem__)
    if names and ranks[names[0]] == 0:
        return names[0], columns[names[0]]
    training_rank = get_source_rank(listing.training.group_column or listing.layout.groups or "")
    if column := next((name for name in names if ranks[name] == training_rank), None):
        return column, clear_placeholders(columns[column], [None] * len(samples))
    if not listing.labelled or any(sample.fold for sample in samples):
        return None
    labels = [sample.label for sample in samples]
    candidates = {name: clear_placeholders(columns[name], labels) for name in names}
    chosen = None
    for name, values in (candidates | {"": [sample.group for sample in samples]}).items():
        pairs = set(zip(chosen[1], values, strict=True)) if chosen else set()
        is_coarser = not chosen or (all(values) and len({*chosen[1]}) == len(pairs) > len(set(values)))
        if is_coarser and can_group_by(values, labels):
            chosen = name, values
    for name, values in candidates.items():
        if listing.is_training and not chosen and 1 < len(set(values)) < len(values):
            listing.notes.append(f"If samples with the same {name} are related, pass --groups '{name}'.")
    return chosen
