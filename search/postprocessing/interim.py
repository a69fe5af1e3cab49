"""Keeping a usable ensemble on disk while the search runs."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from ensemble.artifacts.paths import ENSEMBLE_FILE
from ensemble.artifacts.schema import write_ensemble
from ensemble.artifacts.student_versions import archive_student, remove_test_predictions
from ensemble.config import Selection
from ensemble.scoring.metrics import METRICS
from search.postprocessing.selection import select_ensemble
from search.storage.run_directory import RunDirectory

START_DELAY_SECONDS = 1.0  # After the last job, the final selection makes this one redundant.
BACKOFF_FACTOR = 19  # Selecting from a large pool takes at most a twentieth of a core.


class InterimSelector:
    """Selects in a separate thread, so that no worker waits. `on_selection` gets a summary and seconds."""

    def __init__(
        self,
        run_directory: RunDirectory,
        selection: Selection,
        on_selection: Callable[[str, float], None] = lambda *_: None,
    ) -> None:
        self._run_directory = run_directory
        self._selection = selection.remove_latency_limit()
        self._on_selection = on_selection
        self._thread = ThreadPoolExecutor(1)
        self._futures: list[Future[None]] = []
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.shutdown(cancel_futures=True)

    def refresh(self) -> None:
        """Schedule a selection. Raise the exception of the previous one, if it failed."""
        self._futures = [future for future in self._futures if not future.cancel()]
        while self._futures and self._futures[0].done():
            self._futures.pop(0).result()
        # Not in the thread, where the files could disappear during an upload.
        archive_student(self._run_directory.path)
        remove_test_predictions(self._run_directory.path)
        self._futures.append(self._thread.submit(self._select_and_back_off))

    def _select_and_back_off(self) -> None:
        if self._closed.wait(START_DELAY_SECONDS):
            return
        started_at = time.monotonic()
        pool, ensemble = select_ensemble(self._run_directory, self._selection)
        write_ensemble(self._run_directory.path / ENSEMBLE_FILE, ensemble)
        seconds = time.monotonic() - started_at
        score = f"{METRICS[ensemble.metric].title} {ensemble.estimate.score:.3f}"
        self._on_selection(f"{score} from {len(ensemble.members)} of {len(pool.members)} members", seconds)
        self._closed.wait(BACKOFF_FACTOR * seconds)
