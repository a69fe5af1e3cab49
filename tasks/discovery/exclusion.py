"""Matching paths against the --exclude patterns."""

import glob
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from tasks.discovery.sample import Listing, Sample
from tasks.runtime.text import normalize_unicode

EXCLUDED_REASON = "matches --exclude"

type PathPredicate = Callable[[str], object]


def compile_exclusion(patterns: Sequence[str]) -> PathPredicate | None:
    """Return a predicate for relative paths that match a pattern or are inside a directory that does.

    A pattern matches at any depth, unless it starts with "/" or "./". Without patterns, return None.
    """
    expressions = []
    for pattern in patterns:
        text = normalize_unicode(pattern).replace("\\", "/").rstrip("/")
        text = text.partition("/")[2] if text.startswith(("/", "./")) else f"**/{text}"
        expressions += [
            glob.translate(variant, recursive=True, include_hidden=True, seps="/")
            for variant in (text, f"{text}/**")
        ]
    return re.compile("|".join(expressions)).match if expressions else None


def skip_excluded_ids(container: Path, samples: list[Sample], listing: Listing) -> list[Sample]:
    """Return the samples of `container` whose ids match no --exclude pattern, and record the others."""
    is_excluded = compile_exclusion(listing.layout.exclude)
    excluded_ids = {sample.id: None for sample in samples if is_excluded and is_excluded(sample.id)}
    listing.diagnostics.skipped |= {f"{container}/{name}": EXCLUDED_REASON for name in excluded_ids}
    return [sample for sample in samples if sample.id not in excluded_ids]
