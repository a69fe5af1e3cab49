"""Writing a search's trials, completion times and history to the run directory."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from typing import NamedTuple, Self

from ensemble.artifacts.paths import HISTORY_FILE
from search.jobs import Job, JobResult
from search.storage.history import write_history
from search.storage.timeline import Timeline
from search.strategies.base import SearchStrategy
from tasks.recipe import Candidate

WRITE_BACKOFF_FACTOR = 20  # Rewriting a long history takes at most a twentieth of the time.


class _PendingWrite(NamedTuple):
    job: Job
    seconds: float
    future: Future[None]


class Recorder:
    """Trials are written in a separate thread, so that no worker waits for the disk."""

    def __init__(
        self, strategy: SearchStrategy, on_candidate_complete: Callable[[], None] | None = None
    ) -> None:
        self._strategy = strategy
        self._run_directory = strategy.run_directory
        self._on_candidate_complete = on_candidate_complete
        self._thread = ThreadPoolExecutor(1)
        self._pending_writes: deque[_PendingWrite] = deque()
        self._timeline = Timeline(self._run_directory.path)
        self._recorded_attempt_count = 0
        self._deleted_candidates: set[Candidate] = set()
        self._next_history_write = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Write every trial that has arrived, whatever ended the search."""
        self._thread.shutdown()
        # After an error, a full disk has been reported already.
        with suppress(OSError) if error_type else nullcontext():
            self._timeline.write()
            self.save_history(force=True, is_final=not error_type)

    def submit_result(self, job: Job, result: JobResult) -> None:
        pretrained = self._strategy.backbone_store.pretrained[job.candidate.backbone]

        def write_trials() -> None:
            if result.features is not None:
                self._run_directory.feature_cache.write_features(job.candidate, result.features)
            for trial in result.trials:
                self._run_directory.write_trial(job.candidate, trial, pretrained)

        self._pending_writes.append(
            _PendingWrite(job, result.usage.seconds, self._thread.submit(write_trials))
        )

    def flush_writes(self, max_pending: float) -> Iterator[tuple[Job, float]]:
        """Yield each written job and its seconds, and wait until at most `max_pending` writes remain."""
        writes = self._pending_writes
        while writes and (len(writes) > max_pending or writes[0].future.done()):
            job, seconds, future = writes.popleft()
            future.result()
            if not self._run_directory.list_missing_folds(job.candidate):
                self._timeline.record_completion(job.candidate.name, self._strategy.clock())
                if self._on_candidate_complete:
                    self._on_candidate_complete()
            yield job, seconds

    def save_history(self, *, force: bool = False, is_final: bool = False) -> None:
        """Store the strategy's state. Adaptive members are listed before any of their trials exists."""
        if not (history := self._strategy.get_history(is_final=is_final)):
            return
        steered = self._run_directory.record.steered
        new_attempts = history.attempts[self._recorded_attempt_count :]
        self._recorded_attempt_count = len(history.attempts)
        adaptive = [attempt.candidate for attempt in new_attempts if attempt.is_adaptive]
        if names := [name for candidate in adaptive for name in candidate.members.values()]:
            self._run_directory.update_record(steered=tuple(dict.fromkeys([*steered, *names])))

        started_at = self._strategy.clock()
        if not force and started_at < self._next_history_write:
            return
        write_history(self._run_directory.path / HISTORY_FILE, history)
        discarded = {attempt.candidate for attempt in history.attempts if not attempt.is_live}
        for candidate in discarded - self._deleted_candidates:
            self._run_directory.delete_trials(candidate)
        self._deleted_candidates = discarded
        self._run_directory.store.sync_changes()
        self._next_history_write = started_at + WRITE_BACKOFF_FACTOR * (self._strategy.clock() - started_at)
