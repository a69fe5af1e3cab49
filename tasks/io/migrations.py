"""Reading the stored data of formats 1 and 2. tests/test_stored_formats.py opens archives of both.

This module has what those formats stored differently. What they did not store needs no conversion, and is
optional for its reader:

- Format 1: `RunRecord.grouping`, the interval of `TestScore`, and a member's reference features. It named two
  columns of pictures.parquet differently, so that file is read by position.
- Both: outputs.json, `RunRecord.description`, the pixels of a sample's descriptor, and the digests of a
  plug-in's code and of the weights behind a feature shard.
"""

import re
from typing import Any

# Formats 1 and 2 wrote no tag in Parquet files, and format 1 none in the report and the paper tables.
UNTAGGED_COLUMNS = {
    "sample",
    "label",
    "group",
    "fold",
    "pixels",
    "descriptor",
    "role",
    "subject",
    "image",
    "colorization",
    "png",
}
UNTAGGED_REPORT = re.compile(
    rb'\s*<!doctype html>.*?<link rel="icon" href="data:,">.*?<p>An ensemble of .*</html>\s*', re.DOTALL
)
UNTAGGED_PAPER = re.compile(
    rb"# Results\n\nAll figures are out of fold, on [\d,]+ samples\.\n"
    rb"(((##+ |\| |A fixed ensemble sums |Too few seeds |In percent, as means ).*)?\n)*"
)
_FORMAT_1_STATES = {"on trial": "screening", "dropped": "pruned"}


def migrate_attempt(fields: Any) -> Any:
    """Return an attempt of search.json with the current names of its fields and states."""
    if not isinstance(fields, dict) or "place" not in fields:
        return fields
    return fields | {
        "parameters": fields.get("point"),
        "portfolio_id": None if fields["place"] is None else f"format-1-entry-{fields['place']}",
        "is_adaptive": fields.get("steered"),
        "state": _FORMAT_1_STATES.get(fields["state"], fields["state"]),
    }
