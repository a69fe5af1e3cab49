"""A run from start to end: read and check the data, train what is missing, select, and report."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ensemble.artifacts.paths import (
    LOGITS_DIRECTORY,
    STUDENT_DIRECTORY,
    WEIGHTS_DIRECTORY,
)
from ensemble.artifacts.student_versions import warn_of_dropped_options
from search.clock import Clock
from search.config.settings import Settings
from search.covariates import check_covariates, renew_covariate_members
from search.execution.base import Executor
from search.execution.executors import Executors
from search.plans import Workspace, create_plan
from search.postprocessing.finalize import finalize_run
from search.postprocessing.holdout import load_test
from search.storage.backbone_store import BackboneStore
from search.storage.backend import Location, Store, download_data, is_remote, lock_run_directory
from search.storage.output_checks import check_run_outputs
from search.storage.run_data import RunData, reconcile_samples
from search.storage.run_directory import RunDirectory, read_started_run
from search.strategies import budgeted, grid
from search.updates.transaction import finish_update
from search.updates.update import update_run
from tasks.data.dataset import Dataset, load_dataset
from tasks.data.description import format_dataset, list_overlap_notes
from tasks.data.sample_cache import SampleCache
from tasks.discovery.containers.staging import stage_containers
from tasks.discovery.scan import Manifest, list_samples
from tasks.features.store import FEATURES_DIRECTORY
from tasks.io.atomic import remove_partial_files
from tasks.plugins import load_plugins
from tasks.runtime.errors import InputError
from tasks.runtime.messages import logger, result_logger

_SUBDIRECTORIES = LOGITS_DIRECTORY, WEIGHTS_DIRECTORY, FEATURES_DIRECTORY, STUDENT_DIRECTORY


def run_pipeline(
    data: Location | Manifest,
    out: Location,
    settings: Settings,
    test: Location | Manifest | None,
    started_at: float,
    executor: Executor | None = None,
) -> list[str]:
    """Run the search and return a message for each missing result.

    `started_at` is a `time.monotonic`. An `executor` runs every job, instead of the driver and Ray.
    """
    for source in data, test:
        if isinstance(source, str | Path) and Path(out).resolve().is_relative_to(Path(source).resolve()):
            raise InputError(
                f"--out {out} lies inside the data, where it would be read as a class. Move it out."
            )
    if not is_remote(out):  # Before the lock file is created.
        check_run_outputs(Path(out), settings, bool(test))
    clock = Clock(started_at)
    load_plugins()
    with ExitStack() as stack:

        def open_source(source: Location | Manifest) -> Path | Manifest:
            return source if isinstance(source, Manifest) else stack.enter_context(download_data(source))

        with clock.pause():
            store = stack.enter_context(lock_run_directory(out))
            data_source = open_source(data)
            test_source = open_source(test) if test else None
        stack.enter_context(stage_containers())
        try:
            finish_update(store)
            return _complete_run(
                _read_inputs(data_source, store, settings, test_source), store, clock, executor
            )
        except OSError as error:
            raise InputError(
                f"The run in {out} stopped: {error}. After that is fixed, the same command resumes it."
            ) from error


class _Inputs(NamedTuple):
    settings: Settings
    manifest: Manifest
    train: RunData
    test: Dataset | None
    sample_cache: SampleCache


def _read_inputs(
    data: Path | Manifest, store: Store, settings: Settings, test: Path | Manifest | None
) -> _Inputs:
    """Check the data, and assign its folds. Nothing is written."""
    record = read_started_run(store.path)
    stored_encoding = record.encoding if record else None
    manifest = (
        data
        if isinstance(data, Manifest)
        else list_samples(data, settings.layout, stored_encoding=stored_encoding)
    )
    if isinstance(test, Manifest):
        manifest = replace(manifest, test=test)
        test = None
    has_test = bool(test or manifest.test)
    try:
        check_run_outputs(store.path, settings, has_test)
    except InputError as error:  # For a remote run, name its address and not the working copy.
        raise InputError(str(error).replace(str(store.path), str(store.location), 1)) from None
    sample_cache = SampleCache(store.path / FEATURES_DIRECTORY)
    dataset = load_dataset(manifest, [], cache=sample_cache)
    fold_count = settings.folds or (
        grid.DEFAULT_FOLD_COUNT if settings.is_grid else budgeted.DEFAULT_FOLD_COUNT
    )
    train = reconcile_samples(dataset, settings, fold_count, store, record)
    test_dataset = load_test(test, manifest, train, settings, sample_cache) if has_test else None
    covariate_notes = check_covariates(settings.covariates, train.dataset, test_dataset)
    settings, notes = settings.resolve_class_names(tuple(dataset.classes))
    logger.info(format_dataset(train.dataset))
    if test_dataset:
        logger.info(f"Test data: {format_dataset(test_dataset)}")
        notes += list_overlap_notes(train.dataset, test_dataset)
    for note in notes + covariate_notes:
        logger.info(f"Note: {note}")
    path = str(data.absolute()) if isinstance(data, Path) else None
    return _Inputs(settings, manifest, replace(train, path=path), test_dataset, sample_cache)


def _complete_run(inputs: _Inputs, store: Store, clock: Clock, executor: Executor | None) -> list[str]:
    """Renew what is outdated, run what is missing, and write the results."""
    settings = inputs.settings
    run_directory = RunDirectory(store, inputs.train, settings)
    backbone_store = BackboneStore(store.path, clock, dict(run_directory.record.versions))
    executors = Executors(settings, run_directory.log_path, executor)
    # A larger test set is classified after the search, so that it cannot displace the training.
    is_small_test = inputs.test and len(inputs.test.ids) <= len(inputs.train.dataset.ids)
    workspace = Workspace(
        run_directory, settings, backbone_store, executors, inputs.test if is_small_test else None
    )
    plan = create_plan(workspace)  # It checks the settings, so it precedes any change to the run.
    warn_of_dropped_options(store.path, settings.selection)
    if run_directory.is_outdated:
        with clock.pause():
            update_run(workspace)
        run_directory = RunDirectory(store, replace(inputs.train, update=None), settings)
        plan = create_plan(replace(workspace, run_directory=run_directory))
    remove_partial_files(store.path, *(store.path / name for name in _SUBDIRECTORIES))
    run_directory.initialize_files()
    inputs.sample_cache.save_and_release()
    incomplete_work = plan.execute()
    incomplete_work += renew_covariate_members(replace(workspace, run_directory=run_directory))
    if run_directory.list_complete_candidates():
        finalize_run(
            run_directory, settings, backbone_store, workspace.cost_model, inputs.manifest, inputs.test
        )
    if executors.gpu_problem:
        result_logger.info(f"The trials use the CPU, because the GPU is unusable. {executors.gpu_problem}")
    store.sync_changes()
    return incomplete_work
