"""Progress callbacks. The library reports through them, and a command decides how to display them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

type ProgressCallback = Callable[[str, float, float], None]  # description, completed, total
type ProgressDisplay = Callable[[], AbstractContextManager[ProgressCallback]]

progress_display: ContextVar[ProgressDisplay | None] = ContextVar("progress_display", default=None)


def track_progress() -> AbstractContextManager[ProgressCallback]:
    """Return a context that yields the callback of one task. Without a display, the callback does nothing."""
    display = progress_display.get()
    return display() if display else nullcontext(lambda *_: None)
