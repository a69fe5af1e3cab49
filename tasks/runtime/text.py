"""Ordering, comparing and quoting the names of files, classes and groups."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Hashable, Iterable

from tasks.runtime.errors import InputError

_NUMBER = re.compile(r"(\d+)")


def get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a key that sorts `2` before `10`. The name breaks the tie between `7` and `007`."""
    parts = _NUMBER.split(name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def normalize_unicode(name: str) -> str:
    """Return the NFC form of `name`. macOS stores "é" as two code points, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def compile_pattern(option: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(normalize_unicode(pattern))
    except re.error as error:
        raise InputError(f"{option} '{pattern}' is not a regular expression: {error}.") from None


def get_first_capture(match: re.Match[str] | None) -> str | None:
    """Return the first captured group, or else the whole match. An empty result becomes None."""
    if match is None:
        return None
    return next((text for text in match.groups() if text is not None), match[0]) or None


def find_majority[T: Hashable](values: Collection[T]) -> T | None:
    """Return the value that occurs in more than half of `values`, or None."""
    return next((value for value, count in Counter(values).items() if 2 * count > len(values)), None)


def format_list(names: Iterable[object], limit: int = 3) -> str:
    """Return at most `limit` names for a message, as in "a, b, c and 12 more"."""
    texts = list(map(str, names))
    suffix = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + suffix


def format_count(count: int, noun: str) -> str:
    if noun.endswith("copy") and count != 1:
        return f"{count:,} {noun[:-1]}ies"
    plural_suffix = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural_suffix}"
