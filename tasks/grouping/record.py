"""The origin of a run's groups, as run.json stores it."""

from typing import Literal

from pydantic import BaseModel

from tasks.runtime.text import format_count


class Grouping(BaseModel, frozen=True):
    source: Literal["declared", "dicom", "names"] | None = None
    pattern: str | None = None  # For the source "names".
    near_copy_count: int = 0  # The samples that joined another group, or another sample, as near copies.

    def describe(self) -> str:
        """Return a noun phrase, which is empty without groups."""
        sources = {
            "declared": "the declared groups",
            "dicom": "the DICOM patient ids",
            "names": f"the pattern '{self.pattern}' in the names",
        }
        copies = format_count(self.near_copy_count, "near copy") if self.near_copy_count else None
        return " and ".join(filter(None, [sources.get(self.source or ""), copies]))
