"""Limits on the member count and the prediction latency of an ensemble."""

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from ensemble.artifacts.schema import Timing, get_candidate_name
from tasks.runtime.errors import InputError

_TOLERANCE_MS = 1e-9  # Absorbs rounding, so that 0.1 ms + 0.2 ms meets a limit of 0.3 ms.


@dataclass(frozen=True)
class SelectionConstraints:
    """Limits on a selection, with members given by index.

    A candidate's latency counts once, however many of its heads are selected. The methods rank by score and
    not by score per millisecond, so one slow member can displace several fast ones.
    """

    max_members: int = sys.maxsize
    max_ms: float | None = None
    candidates: Sequence[str] = ()  # The candidate name of each member.
    latencies_ms: dict[str, float] = field(default_factory=dict)  # Milliseconds a sample, by candidate.

    def filter_allowed(self, chosen: list[int], members: Iterable[int]) -> list[int]:
        """Return the `members` that can be added to `chosen` within the limits."""
        selected = set(chosen)
        members = [member for member in members if len(selected) < self.max_members or member in selected]
        if self.max_ms is None:
            return members
        selected_candidates = {self.candidates[index] for index in selected}
        remaining_ms = (
            self.max_ms
            + _TOLERANCE_MS
            - math.fsum(self.latencies_ms[candidate] for candidate in selected_candidates)
        )
        return [
            member
            for member in members
            if self.candidates[member] in selected_candidates or self.get_latency_ms(member) <= remaining_ms
        ]

    def get_latency_ms(self, member: int) -> float:
        """Return the latency of the candidate of `member`, in milliseconds a sample."""
        return self.latencies_ms[self.candidates[member]]

    def add_while_allowed(self, members: list[int], chosen: Sequence[int] = ()) -> list[int]:
        """Return `chosen`, extended in order by each of `members` that stays within the limits."""
        if self.max_ms is None:
            return [*chosen, *members][: self.max_members]
        selected = list(chosen)
        for member in members:
            selected += self.filter_allowed(selected, [member])
        return selected

    def halve_limits(self) -> SelectionConstraints:
        """Return constraints with half the member count and half the latency."""
        return replace(
            self, max_members=max(1, self.max_members // 2), max_ms=self.max_ms and self.max_ms / 2
        )


UNCONSTRAINED = SelectionConstraints()


def build_constraints(
    names: Sequence[str], timing: Timing | None, max_ms: float | None, max_members: int | None = None
) -> SelectionConstraints:
    """Return the constraints for the members `names`. Raise InputError if no member meets them."""
    constraints = SelectionConstraints(max_members or sys.maxsize)
    if max_ms is None:
        return constraints
    candidates = list(map(get_candidate_name, names))
    if timing is None or not timing.ms.keys() >= set(candidates):
        raise InputError(
            "--max-ms needs the latency of every member, but some are not measured in this run. Run the "
            "search command again with --max-ms: it measures them without retraining."
        )
    constraints = replace(constraints, max_ms=max_ms, candidates=candidates, latencies_ms=timing.ms)
    if not constraints.filter_allowed([], range(len(names))):
        min_ms = min(map(constraints.get_latency_ms, range(len(names))))
        raise InputError(
            f"No ensemble meets --max-ms {max_ms:g}: the fastest eligible member takes "
            f"{min_ms:g} ms a sample on {timing.device}. All trials are kept. Give --max-ms {min_ms:g} or "
            "more, or train smaller networks, or run the search with --distill and no limit."
        )
    return constraints
