"""Matching paths against the --exclude patterns."""

import glob
import re
from collections.abc import Callable, Sequence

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
