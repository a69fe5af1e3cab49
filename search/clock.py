"""The time that counts towards a command's budget."""

import time
from collections.abc import Callable, Generator
from contextlib import contextmanager


class Clock:
    def __init__(
        self, started_at: float | None = None, get_time: Callable[[], float] = time.monotonic
    ) -> None:
        """Count from `started_at`, a value of `get_time`, or else from now."""
        self._get_time = get_time
        self._started_at = get_time() if started_at is None else started_at

    def get_elapsed_seconds(self) -> float:
        return self._get_time() - self._started_at

    @contextmanager
    def pause(self) -> Generator[None]:
        """Exclude the block, such as a download or an update, from the elapsed time."""
        elapsed_seconds = self.get_elapsed_seconds()
        try:
            yield
        finally:
            self._started_at = self._get_time() - elapsed_seconds
