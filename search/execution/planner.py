"""Turning proposals into the jobs for whatever the run lacks, in an order that respects their inputs."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator
from itertools import batched, chain

from search.jobs import ExtractJob, FineTuneJob, FitHeadsJob, Job, Outcome, Proposal
from search.storage.run_directory import RunDirectory
from search.strategies.cost_model import CostModel
from tasks.data.dataset import Dataset
from tasks.features.store import get_test_variant
from tasks.recipe import Candidate


class JobPlanner:
    def __init__(
        self,
        run_directory: RunDirectory,
        cost_model: CostModel,
        test: Dataset | None = None,
        previous: RunDirectory | None = None,
    ) -> None:
        """Plan for `run_directory`. The jobs also extract the features of `test`.

        In an update, `previous` is the outdated run, whose fine-tuned networks are not trained again.
        """
        self.run_directory = run_directory
        self.test = test
        self.previous = previous
        self.ready_jobs: deque[Job] = deque()
        self.outcomes: deque[Outcome] = deque()  # Of finished proposals, for the caller to take.
        self._cost_model = cost_model
        self._shard_counts: Counter[Hashable] = Counter()  # Those not yet stored, by extraction.
        self._blocked_jobs: dict[Hashable, list[FitHeadsJob]] = defaultdict(list)  # By extraction.
        self._extraction_errors: dict[Hashable, str] = {}
        self._job_counts: dict[Candidate, int] = {}  # The trial jobs that each open proposal waits for.
        self._seconds: dict[Candidate, float] = defaultdict(float)

    def get_dataset(self, is_test: bool) -> Dataset:
        return self.test if is_test and self.test else self.run_directory.data.dataset

    def iter_waiting_jobs(self) -> Iterator[Job]:
        return chain(self.ready_jobs, *self._blocked_jobs.values())

    def add_proposal(self, proposal: Proposal) -> None:
        candidate = proposal.candidate
        missing_folds = self.run_directory.list_missing_folds(candidate)
        folds = tuple(fold for fold in proposal.folds if fold in missing_folds)
        if not folds:
            self.outcomes.append(Outcome(candidate, 0))
        elif candidate.recipe.frozen and (
            error := self._extraction_errors.get(_identify_extraction(candidate, False))
        ):
            self.outcomes.append(Outcome(candidate, 0, error))
        elif candidate.recipe.frozen:
            self._job_counts[candidate] = 1
            extraction = self._add_extraction(candidate, is_test=False)
            self._blocked_jobs[extraction].append(FitHeadsJob(candidate, folds))
            self._release_blocked_jobs(extraction)
            if self.test:
                self._add_extraction(candidate, is_test=True)
        else:
            self._job_counts[candidate] = len(folds)
            untrained = self.previous.list_missing_folds(candidate) if self.previous else folds
            self.ready_jobs += [
                FineTuneJob(candidate, fold, is_trained=fold not in untrained) for fold in folds
            ]

    def complete_job(self, job: Job, seconds: float) -> None:
        """Take note that the result of `job` is stored."""
        candidate = job.candidate
        self._seconds[candidate] += seconds
        if isinstance(job, ExtractJob):
            extraction = _identify_extraction(candidate, job.is_test)
            self._shard_counts[extraction] -= 1
            self._release_blocked_jobs(extraction)
        elif candidate in self._job_counts:
            self._job_counts[candidate] -= 1
            if not self._job_counts[candidate]:
                self._close_proposal(candidate, None)

    def fail_job(self, job: Job, cause: str) -> None:
        """Fail the proposals that need `job`, and drop their other jobs."""
        if isinstance(job, ExtractJob):
            extraction = _identify_extraction(job.candidate, job.is_test)
            self._shard_counts[extraction] -= 1
            self._extraction_errors[extraction] = cause
            failed = [blocked.candidate for blocked in self._blocked_jobs.pop(extraction, [])]
        else:
            failed = [job.candidate]
        for candidate in self._job_counts.keys() & failed:
            self._close_proposal(candidate, cause)
        for dropped in [waiting for waiting in self.ready_jobs if waiting.candidate in failed]:
            self.ready_jobs.remove(dropped)
            if isinstance(dropped, ExtractJob):
                self._shard_counts[_identify_extraction(dropped.candidate, dropped.is_test)] -= 1

    def _close_proposal(self, candidate: Candidate, error: str | None) -> None:
        del self._job_counts[candidate]
        self.outcomes.append(Outcome(candidate, self._seconds.pop(candidate, 0), error))

    def _add_extraction(self, candidate: Candidate, *, is_test: bool) -> Hashable:
        """Queue shards of the samples without features, unless another candidate has queued them."""
        extraction = _identify_extraction(candidate, is_test)
        if not self._shard_counts[extraction]:
            store = self.run_directory.open_features(
                candidate, get_test_variant(candidate) if is_test else ""
            )
            if rows := store.find_missing_rows(self.get_dataset(is_test).digests).tolist():
                shards = list(
                    batched(rows, self._cost_model.choose_shard_size(candidate, len(rows)), strict=False)
                )
                self.ready_jobs += [ExtractJob(candidate, shard, is_test) for shard in shards]
                self._shard_counts[extraction] = len(shards)
        return extraction

    def _release_blocked_jobs(self, extraction: Hashable) -> None:
        """Queue heads before other jobs, so that a member exists early."""
        if not self._shard_counts[extraction]:
            self.ready_jobs.extendleft(self._blocked_jobs.pop(extraction, []))


def _identify_extraction(candidate: Candidate, is_test: bool) -> Hashable:
    return candidate.colorization, candidate.backbone, candidate.extractor_key, is_test
