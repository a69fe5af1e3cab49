"""Writing the results of jobs, the completion times and the history to the run directory."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from typing import NamedTuple, Self

from ensemble.artifacts.paths import HISTORY_FILE
from search.clock import Clock
from search.execution.planner import JobPlanner
from search.jobs import ExtractJob, FineTuneJob, Job, JobResult
from search.storage.backbone_store import BackboneStore
from search.storage.history import History, write_history
from search.storage.timeline import Timeline
from tasks.features.store import get_test_variant
from tasks.recipe import Candidate

WRITE_BACKOFF_FACTOR = 20  # Rewriting a long history takes at most a twentieth of the time.


class _PendingWrite(NamedTuple):
    job: Job
    seconds: float
    future: Future[None]


class Recorder:
    """Results are written in a separate thread, so that no worker waits for the disk."""

    def __init__(
        self,
        planner: JobPlanner,
        backbone_store: BackboneStore,
        clock: Clock,
        history: History | None = None,
        on_candidate_complete: Callable[[], None] = lambda: None,
    ) -> None:
        """`history` is that of earlier commands. Its attempts are the list that the strategy extends."""
        self._planner = planner
        self._run_directory = planner.run_directory
        self._backbone_store = backbone_store
        self._clock = clock
        self._history = history
        self._on_candidate_complete = on_candidate_complete
        self._thread = ThreadPoolExecutor(1)
        self._pending_writes: deque[_PendingWrite] = deque()
        self._timeline = None if planner.previous else Timeline(self._run_directory.path)
        self._recorded_attempt_count = 0
        self._deleted_candidates: set[Candidate] = set()
        self._next_history_write = 0.0
        self.final_spent_seconds: float | None = None  # To store instead of the elapsed time.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Write every result that has arrived, whatever ended the search."""
        self._thread.shutdown()
        # After an error, a full disk has been reported already.
        with suppress(OSError) if error_type else nullcontext():
            if self._timeline:
                self._timeline.write()
            self.save_history(force=True)

    def record_weights(self, candidate: Candidate) -> None:
        """Store the digest of the pretrained weights, before any of their features exists."""
        self._backbone_store.get_weights(candidate)
        versions = self._backbone_store.versions | self._run_directory.record.versions
        if versions != self._run_directory.record.versions:
            self._run_directory.update_record(versions=versions)

    def submit_result(self, job: Job, result: JobResult) -> None:
        future = self._thread.submit(self._write_result, job, result)
        self._pending_writes.append(_PendingWrite(job, result.usage.seconds, future))

    def _write_result(self, job: Job, result: JobResult) -> None:
        candidate = job.candidate
        run_directory = self._run_directory
        variant = ""
        if isinstance(job, ExtractJob):
            variant = get_test_variant(candidate) if job.is_test else ""
            all_digests = self._planner.get_dataset(job.is_test).digests
            digests = [all_digests[row] for row in job.rows]
        else:
            digests = self._planner.get_dataset(is_test=True).digests
        if isinstance(job, FineTuneJob) and not job.is_trained:
            variant = get_test_variant(candidate, job.fold)
            run_directory.delete_features(candidate, variant)  # Those of an earlier network of this name.
        if result.features is not None:
            run_directory.open_features(candidate, variant).write_shard(digests, result.features)
        for trial in result.trials:
            pretrained = self._backbone_store.get_weights(candidate) if candidate.recipe.frozen else {}
            run_directory.write_trial(candidate, trial, pretrained)

    def flush_writes(self, max_pending: float) -> Iterator[tuple[Job, float]]:
        """Yield each written job and its seconds, and wait until at most `max_pending` writes remain."""
        writes = self._pending_writes
        while writes and (len(writes) > max_pending or writes[0].future.done()):
            job, seconds, future = writes.popleft()
            future.result()
            if not isinstance(job, ExtractJob) and not self._run_directory.list_missing_folds(job.candidate):
                self._record_completion(job.candidate)
            yield job, seconds

    def _record_completion(self, candidate: Candidate) -> None:
        elapsed_seconds = self._clock.get_elapsed_seconds()
        if self._timeline:
            self._timeline.record_completion(candidate.name, elapsed_seconds)
        if self._history and (attempt := self._history.find_attempt(candidate)):
            attempt.completed_at = self._history.spent + elapsed_seconds
        self._on_candidate_complete()

    def save_history(self, *, force: bool = False) -> None:
        """Store the attempts. Adaptive members are listed before any of their trials exists."""
        if not (history := self._history):
            return
        steered = self._run_directory.record.steered
        new_attempts = history.attempts[self._recorded_attempt_count :]
        self._recorded_attempt_count = len(history.attempts)
        adaptive = [attempt.candidate for attempt in new_attempts if attempt.is_adaptive]
        if names := [name for candidate in adaptive for name in candidate.members.values()]:
            self._run_directory.update_record(steered=tuple(dict.fromkeys([*steered, *names])))

        started_at = self._clock.get_elapsed_seconds()
        if not force and started_at < self._next_history_write:
            return
        spent = self.final_spent_seconds or history.spent + started_at
        write_history(self._run_directory.path / HISTORY_FILE, history.model_copy(update={"spent": spent}))
        discarded = {attempt.candidate for attempt in history.attempts if not attempt.is_live}
        for candidate in discarded - self._deleted_candidates:
            self._run_directory.delete_trials(candidate)
        self._deleted_candidates = discarded
        self._run_directory.store.sync_changes()
        write_seconds = self._clock.get_elapsed_seconds() - started_at
        self._next_history_write = started_at + WRITE_BACKOFF_FACTOR * write_seconds
