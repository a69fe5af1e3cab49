"""What to train, and where."""

from typing import TYPE_CHECKING

from search.api import UnfinishedError, run_search
from tasks.runtime.errors import InputError

if TYPE_CHECKING:
    from search.estimator import EnsembleSearchClassifier

__all__ = ["EnsembleSearchClassifier", "InputError", "UnfinishedError", "run_search"]


def __getattr__(name: str) -> object:
    """Import the estimator on first use, so that --help does not wait for scikit-learn."""
    if name != "EnsembleSearchClassifier":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from search.estimator import EnsembleSearchClassifier

    return EnsembleSearchClassifier
