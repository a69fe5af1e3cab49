"""times.json: the elapsed time at which each candidate completed, summed over all commands of a run."""

import time
from pathlib import Path

from ensemble.artifacts.paths import TIMES_FILE
from ensemble.report.run_metadata import CompletionTimes
from tasks.io.atomic import write_atomic

# Rewriting the file for each of thousands of candidates would slow the driver.
_WRITE_INTERVAL_SECONDS = 5.0


class Timeline:
    def __init__(self, run_directory: Path) -> None:
        self._path = run_directory / TIMES_FILE
        self._last_write_time = 0.0
        self.times = CompletionTimes.read(self._path) if self._path.exists() else CompletionTimes()
        self._previous_seconds = max(self.times.completed_at.values(), default=0)

    def record_completion(self, candidate: str, seconds: float) -> None:
        """Record that `candidate` completed `seconds` after the start of the current command."""
        self.times.completed_at.setdefault(candidate, round(self._previous_seconds + seconds, 1))
        if time.monotonic() - self._last_write_time > _WRITE_INTERVAL_SECONDS:
            self.write()

    def write(self) -> None:
        write_atomic(self._path, self.times.model_dump_json(indent=2) + "\n")
        self._last_write_time = time.monotonic()
