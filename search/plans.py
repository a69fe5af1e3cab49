"""The work of one command: a strategy with its budget, assembled from the settings, and its execution."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ensemble.artifacts.paths import HISTORY_FILE, LOG_FILE
from search.clock import Clock
from search.config.settings import Settings
from search.execution.executors import Executors
from search.execution.planner import JobPlanner
from search.execution.recorder import Recorder
from search.execution.scheduler import Scheduler
from search.jobs import Proposal
from search.postprocessing.interim import InterimSelector
from search.storage.backbone_store import BackboneStore
from search.storage.history import History
from search.storage.run_directory import RunDirectory
from search.strategies.budget import SHUTDOWN_SECONDS, Budget
from search.strategies.budgeted import (
    MAX_CONSECUTIVE_FAILURES,
    MIN_JOB_SECONDS,
    BudgetedSearch,
    has_too_many_failures,
)
from search.strategies.cost_model import CostModel
from search.strategies.default_space import DEFAULT_BUDGET, may_have_gpus
from search.strategies.grid import FixedStrategy, estimate_weight_bytes, list_grid_candidates
from search.strategies.objective import ScreeningObjective
from search.strategies.proposer import CandidateProposer
from tasks.backbones.names import STATISTICS_BACKBONE
from tasks.data.dataset import Dataset
from tasks.runtime.errors import InputError


@dataclass
class Workspace:
    """A run, and what its jobs need."""

    run_directory: RunDirectory
    settings: Settings
    backbone_store: BackboneStore
    executors: Executors
    test: Dataset | None = None  # Test data whose features the jobs extract.
    cost_model: CostModel = field(init=False)

    def __post_init__(self) -> None:
        self.cost_model = CostModel(
            self.backbone_store,
            self.run_directory.data.dataset,
            len(self.run_directory.record.folds),
            len(self.test.ids) if self.test else 0,
            on_gpu=may_have_gpus(self.settings),
        )

    @property
    def clock(self) -> Clock:
        return self.backbone_store.clock


class FixedPlan:
    """Given trials: those of a grid, or those that an update renews."""

    def __init__(
        self, workspace: Workspace, proposals: list[Proposal], previous: RunDirectory | None = None
    ) -> None:
        """In an update, `previous` is the outdated run. An update has no time limit."""
        self._workspace = workspace
        self._previous = previous
        self._is_fine_tuning = not any(candidate.recipe.frozen for candidate, _ in proposals)
        self._trial_count = sum(len(folds) for _, folds in proposals)
        self._proposals = proposals

    def list_missing_trials(self) -> list[Proposal]:
        missing = []
        for candidate, folds in self._proposals:
            missing_folds = self._workspace.run_directory.list_missing_folds(candidate)
            if folds := tuple(fold for fold in folds if fold in missing_folds):
                missing.append(Proposal(candidate, folds))
        return missing

    def execute(self) -> list[str]:
        """Run the jobs, and return one message for each candidate that is then still missing."""
        if not (proposals := self.list_missing_trials()):
            return []
        workspace = self._workspace
        settings = workspace.settings
        # A grid may have many more members than it selects, so it extracts no test features in advance.
        planner = JobPlanner(workspace.run_directory, workspace.cost_model, previous=self._previous)
        budget = Budget(workspace.clock, workspace.cost_model, None if self._previous else settings.budget)
        with Recorder(planner, workspace.backbone_store, workspace.clock) as recorder:
            scheduler = Scheduler(
                FixedStrategy(proposals),
                planner,
                recorder,
                budget,
                workspace.backbone_store,
                settings,
                trial_count=sum(len(folds) for _, folds in proposals),
                job_count=self._trial_count if self._is_fine_tuning else None,
            )
            workspace.executors.run_jobs(scheduler)
        default_cause = "the run ended first; the same command continues it"
        return [
            f"{candidate.name} is missing: {scheduler.failure_causes.get(candidate, default_cause)}"
            for candidate, _ in self.list_missing_trials()
        ]


class SearchPlan:
    """A search within the budget. The constructor raises `InputError` for settings that cannot work."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        run_directory = workspace.run_directory
        settings = workspace.settings
        history_path = run_directory.path / HISTORY_FILE
        self.history = (
            History.read(history_path) if history_path.exists() and run_directory.trials else History()
        )
        self._budget = Budget(
            workspace.clock,
            workspace.cost_model,
            settings.budget or DEFAULT_BUDGET,
            self.history.spent,
            self._has_network_member,
        )
        self.proposer = CandidateProposer(
            settings,
            run_directory.data.dataset,
            workspace.backbone_store,
            workspace.cost_model,
            self.history.attempts,
        )
        if not run_directory.list_complete_candidates():
            self._check_budget()

    def _has_network_member(self) -> bool:
        """The first pretrained backbone always finishes, since band statistics alone can be far weaker."""
        candidates = self._workspace.run_directory.list_complete_candidates()
        return any(candidate.backbone != STATISTICS_BACKBONE for candidate in candidates)

    def _check_budget(self) -> None:
        budget = self._budget
        if self.proposer.propose_frozen_attempt(budget.get_capacity().can_fit):
            return
        cheapest = self.proposer.propose_cheapest_attempt().candidate
        job_seconds = (
            budget.cost_model.estimate_candidate_seconds(cheapest) / budget.get_capacity().slot_count
        )
        required = (
            budget.clock.get_elapsed_seconds()
            + job_seconds
            + budget.estimate_final_seconds(cheapest)
            + SHUTDOWN_SECONDS
        )
        if required > budget.total_seconds:
            raise InputError(
                f"A budget of {budget.total_seconds:g} s is too small for any member: start-up and the least "
                f"expensive member take about {required:.0f} s here. "
                f"Give --budget {required * 1.2:.0f}s or more."
            )

    def execute(self) -> list[str]:
        """Run the search if any budget is left, and return one message for each missing result."""
        run_directory = self._workspace.run_directory
        attempts = self.history.attempts
        stored_count = len(attempts)
        has_time = self._budget.get_capacity().remaining_seconds > MIN_JOB_SECONDS
        if has_time or not run_directory.list_complete_candidates():
            self._run_search(lambda: has_too_many_failures(attempts[stored_count:]))
        log = f"{LOG_FILE} in {run_directory.store.location}"
        if not run_directory.list_complete_candidates():
            return [f"No candidate could be trained. See {log}."]
        if has_too_many_failures(attempts[stored_count:]):
            return [
                f"The search stopped after {MAX_CONSECUTIVE_FAILURES} consecutive candidates failed; "
                f"see {log}. The same command uses the rest of the budget."
            ]
        return [
            f"{attempt.candidate.name} is damaged; a larger --budget trains it again."
            for attempt in attempts
            if attempt.completed_at and run_directory.list_missing_folds(attempt.candidate)
        ]

    def _run_search(self, has_stopped_early: Callable[[], bool]) -> None:
        workspace = self._workspace
        run_directory = workspace.run_directory
        settings = workspace.settings
        budget = self._budget
        complete_candidates = run_directory.list_complete_candidates()
        objective = ScreeningObjective(run_directory, settings.selection)
        strategy = BudgetedSearch(
            self.history, self.proposer, objective, run_directory.record.folds, complete_candidates
        )
        for candidate in filter(self.proposer.can_train, complete_candidates):
            budget.add_candidate(candidate)
        planner = JobPlanner(run_directory, workspace.cost_model, workspace.test)

        def record_selection(summary: str, seconds: float) -> None:
            scheduler.ensemble_summary = summary
            budget.selection_seconds = seconds

        with (
            InterimSelector(run_directory, settings.selection, record_selection) as interim,
            Recorder(
                planner, workspace.backbone_store, workspace.clock, self.history, interim.refresh
            ) as recorder,
        ):
            scheduler = Scheduler(strategy, planner, recorder, budget, workspace.backbone_store, settings)
            workspace.executors.run_jobs(scheduler)
            if not has_stopped_early():  # The same command then does nothing.
                recorder.final_spent_seconds = max(budget.total_seconds, self.history.spent)


def create_plan(workspace: Workspace) -> FixedPlan | SearchPlan:
    """Return the plan for the settings, or raise `InputError` if they or the free disk space rule it out."""
    run_directory = workspace.run_directory
    backbone_store = workspace.backbone_store
    folds = run_directory.record.folds
    if not workspace.settings.is_grid:
        search = SearchPlan(workspace)
        # The final pool is not known, so this covers one candidate of each backbone.
        arrays = (array for weights in backbone_store.pretrained.values() for array in weights.values())
        run_directory.require_disk_space(len(folds) * sum(array.nbytes for array in arrays))
        return search
    dataset = run_directory.data.dataset
    candidates = list_grid_candidates(
        workspace.settings, dataset, backbone_store, set(run_directory.trials.values())
    )
    grid = FixedPlan(workspace, [Proposal(candidate, folds) for candidate in candidates])
    run_directory.require_disk_space(
        estimate_weight_bytes(grid.list_missing_trials(), backbone_store, dataset.encoding.channels)
    )
    return grid
