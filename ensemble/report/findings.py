"""The result of an analysis that adds to the summary and to the report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Finding:
    warnings: Sequence[str] = ()  # They undermine the score, and are shown directly below it.
    advice: Sequence[str] = ()  # Shown after the first screen.
    # A report section is templates/{section}.html, whose element has the id `section`. The template reads
    # `finding.values` and the variables of report.html.
    section: str = ""
    title: str = ""  # Of the section, in the navigation.
    values: Mapping[str, Any] = field(default_factory=dict)
