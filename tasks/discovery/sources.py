"""Whether metadata that names each sample's source, such as a patient, can serve as groups."""

import statistics
from collections import Counter
from collections.abc import Hashable, Sequence

_MIN_SOURCE_COUNT = 5
_MIN_SOURCES_PER_CLASS = 2


def can_group_by(sources: Sequence[str | None], labels: Sequence[Hashable]) -> bool:
    """Return whether `sources` repeat, and do not merely spell the class. An empty value is unknown."""
    known_pairs = [(source, label) for source, label in zip(sources, labels, strict=True) if source]
    source_count = len({source for source, _ in known_pairs})
    if not _MIN_SOURCE_COUNT <= source_count < len(known_pairs):
        return False
    source_counts = Counter(label for _, label in set(known_pairs))
    return statistics.median_low(source_counts[label] for _, label in known_pairs) >= _MIN_SOURCES_PER_CLASS
