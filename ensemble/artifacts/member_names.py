"""The parser of member names, which `tasks.recipe.Candidate` formats."""

import re
from typing import NamedTuple

# COLORIZATION-BACKBONE-SIZEpx-DIGEST-sSEED. The logits store the same fields, but in one file per trial.
_CANDIDATE_PATTERN = re.compile(r"(\w+)-(.+)-(\d+)px-\w+-s\d+")


class MemberName(NamedTuple):
    """The fields of a member name. The last three are empty for a member that another tool added."""

    candidate: str
    head: str
    colorization: str = ""
    backbone: str = ""
    size: str = ""  # px


def parse_member_name(name: str) -> MemberName:
    """Return the fields of a name of the form CANDIDATE-HEAD. `candidate` is empty without a hyphen."""
    candidate, _, head = name.rpartition("-")
    match = _CANDIDATE_PATTERN.fullmatch(candidate)
    return MemberName(candidate, head, *(match.groups() if match else ()))
