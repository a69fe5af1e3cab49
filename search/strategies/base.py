"""The interface of a search strategy."""

from typing import Protocol

from search.jobs import Outcome, Proposal
from search.strategies.budget import Capacity


class Strategy(Protocol):
    def ask(self, capacity: Capacity) -> Proposal | None:
        """Return None if nothing should start now. If no job is running either, the search is over."""

    def tell(self, outcome: Outcome) -> None:
        """Take note of the outcome of a proposal."""
