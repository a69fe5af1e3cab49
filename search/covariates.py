"""The members on the columns that --covariates names, which are fitted after the search."""

from dataclasses import replace

from ensemble.artifacts.columns import extract_columns
from search.jobs import Proposal
from search.plans import FixedPlan, Workspace
from search.strategies.feature_source import derive_frozen_candidate
from tasks.data.covariates import Covariate, check_columns, fit_covariates, gather_columns
from tasks.data.dataset import Dataset
from tasks.models.checkpoint import get_refit_weights_path
from tasks.recipe import COVARIATE_HEADS
from tasks.runtime.errors import InputError


def check_covariates(names: tuple[str, ...], train: Dataset, test: Dataset | None) -> list[str]:
    """Return notes on the named columns, or raise `InputError` if either data set cannot provide them."""
    covariates = _fit_named_columns(names, train)
    if not (covariates and test):
        return []
    try:
        return check_columns(covariates, gather_columns(test.samples))
    except InputError as error:
        raise InputError(f"In the test data: {error}") from None


def _fit_named_columns(names: tuple[str, ...], train: Dataset) -> tuple[Covariate, ...]:
    """Return the encodings. A column that holds the label, id or fold cannot be named."""
    return fit_covariates(names, extract_columns(train, train.description), train.groups) if names else ()


def renew_covariate_members(workspace: Workspace) -> list[str]:
    """Fit the members on the named columns, and delete those on other columns or on edited cells.

    Return a message for each missing result.
    """
    run_directory = workspace.run_directory
    settings = workspace.settings
    covariates = _fit_named_columns(settings.covariates, run_directory.data.dataset)
    candidates = run_directory.list_complete_candidates()
    incomplete_work = []
    if covariates and candidates and not settings.reproduce:
        candidate = derive_frozen_candidate(
            candidates, covariates=covariates, heads=COVARIATE_HEADS, refit=True, balance=1
        )
        unlimited = replace(workspace, settings=settings.model_copy(update={"budget": None}))
        incomplete_work = FixedPlan(unlimited, [Proposal(candidate, run_directory.record.folds)]).execute()
    for candidate in set(run_directory.trials.values()):
        if candidate.recipe.covariates not in ((), covariates):
            run_directory.delete_trials(candidate)
            run_directory.store.delete_file(get_refit_weights_path(run_directory.path, candidate.name))
    return incomplete_work
