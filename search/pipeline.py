"""A run from start to end: read and check the data, train what is missing, select, and report."""

import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from search.config.settings import Settings
from search.execution.in_process import InProcessExecutor
from search.execution.ray.session import connect_ray
from search.execution.recorder import Recorder
from search.execution.scheduler import schedule_jobs
from search.postprocessing.finalize import finalize_run
from search.postprocessing.holdout import load_test
from search.postprocessing.interim import InterimSelector
from search.storage.backbone_store import BackboneStore
from search.storage.backend import Location, Store, download_data, is_remote, lock_run_directory
from search.storage.output_checks import check_run_outputs
from search.storage.run_data import RunData, continue_stored_data, split_new_data
from search.storage.run_directory import RunDirectory, read_started_run, read_stored_shapes
from search.strategies.base import RAY_START_SECONDS, SearchStrategy
from search.strategies.budgeted import BudgetedSearch
from search.strategies.grid import GridSearch
from search.updates.transaction import finish_update
from search.updates.update import update_run
from tasks.data.dataset import Dataset, load_dataset
from tasks.data.description import format_dataset, list_overlap_notes
from tasks.discovery.containers.staging import stage_containers
from tasks.discovery.scan import Manifest, compute_median_side, list_samples
from tasks.grouping.inference import read_groups
from tasks.plugins import load_plugins
from tasks.runtime.cuda_support import find_cuda_problem, has_nvidia_gpu
from tasks.runtime.device import get_default_device
from tasks.runtime.errors import InputError
from tasks.runtime.messages import logger, result_logger


def run_pipeline(
    data: Location, out: Location, settings: Settings, test: Location | None, started_at: float
) -> list[str]:
    """Run the search and return a message for each missing result. `started_at` is a `time.monotonic`."""
    if any(source and Path(out).resolve().is_relative_to(Path(source).resolve()) for source in (data, test)):
        raise InputError(f"--out {out} lies inside the data, where it would be read as a class. Move it out.")
    if not is_remote(out):  # Before the lock file is created.
        check_run_outputs(Path(out), settings, bool(test))
    download_started_at = time.monotonic()
    load_plugins()
    with lock_run_directory(out) as store, ExitStack() as stack:
        data_path = stack.enter_context(download_data(data))
        test_path = stack.enter_context(download_data(test)) if test else None
        started_at += time.monotonic() - download_started_at  # Downloads are not part of the budget.
        stack.enter_context(stage_containers())
        try:
            finish_update(store)
            inputs = _read_inputs(data_path, store, settings, test_path)
            strategy = _create_strategy(inputs, store, started_at)
            run_directory = strategy.run_directory
            run_directory.initialize_files()
            notes = _train_candidates(strategy) if strategy.has_work() else []
            if run_directory.list_complete_candidates():
                finalize_run(
                    run_directory, inputs.settings, strategy.backbone_store, inputs.manifest, inputs.test
                )
            for note in notes:
                result_logger.info(note)
            store.sync_changes()
        except OSError as error:
            raise InputError(
                f"The run in {out} stopped: {error}. After that is fixed, the same command resumes it."
            ) from error
        return strategy.list_incomplete_work()


class _Inputs(NamedTuple):
    settings: Settings
    manifest: Manifest
    median_side: int
    train: RunData
    test: Dataset | None


def _get_strategy_type(settings: Settings) -> type[SearchStrategy]:
    return GridSearch if settings.is_grid else BudgetedSearch


def _read_inputs(data: Path, store: Store, settings: Settings, test: Path | None) -> _Inputs:
    """Decode and check the data, and assign its folds. Nothing is written."""
    manifest = list_samples(data, settings.layout)
    has_test = bool(test or manifest.test)
    try:
        check_run_outputs(store.path, settings, has_test)
    except InputError as error:  # For a remote run, name its address and not the working copy.
        raise InputError(str(error).replace(str(store.path), str(store.location), 1)) from None
    strategy_type = _get_strategy_type(settings)
    side = settings.size or compute_median_side(manifest)
    # Members of an earlier command on this run need their own shapes.
    shapes = strategy_type.list_shapes(settings, side, len(manifest.samples)) | read_stored_shapes(store.path)
    dataset = load_dataset(manifest, shapes)
    fold_count = settings.folds or strategy_type.default_fold_count
    if record := read_started_run(store.path):
        train = continue_stored_data(dataset, settings, fold_count, store, record)
    else:
        train = split_new_data(dataset, settings, fold_count)
    test_dataset = load_test(test, manifest, train, settings) if has_test else None
    settings, notes = settings.resolve_class_names(tuple(dataset.classes))
    logger.info(format_dataset(train.dataset))
    if test_dataset:
        logger.info(f"Test data: {format_dataset(test_dataset)}")
        notes += list_overlap_notes(
            replace(dataset, groups=read_groups(train.grouping, dataset)), test_dataset
        )
    for note in notes:
        logger.info(f"Note: {note}")
    return _Inputs(settings, manifest, side, replace(train, path=str(data.absolute())), test_dataset)


def _create_strategy(inputs: _Inputs, store: Store, started_at: float) -> SearchStrategy:
    """Return the strategy, whose constructor checks the settings. A run on earlier data is then updated."""
    settings = inputs.settings
    backbone_store = BackboneStore(inputs.train.dataset, inputs.median_side)
    test_sample_count = len(inputs.test.ids) if inputs.test else 0

    def get_elapsed_seconds() -> float:
        return time.monotonic() - started_at - backbone_store.download_seconds

    def open_run(data: RunData) -> SearchStrategy:
        run_directory = RunDirectory(store, data, settings)
        return _get_strategy_type(settings)(
            settings, backbone_store, run_directory, get_elapsed_seconds, test_sample_count
        )

    strategy = open_run(inputs.train)
    if inputs.train.update:
        update_started_at = time.monotonic()
        update_run(strategy.run_directory, settings)
        started_at += time.monotonic() - update_started_at
        strategy = open_run(replace(inputs.train, update=None))
    if strategy.has_work():
        strategy.run_directory.require_disk_space(strategy.estimate_disk_bytes())
    return strategy


def _train_candidates(strategy: SearchStrategy) -> list[str]:
    """Run the strategy's jobs, and return notes for the summary."""
    settings = strategy.settings
    with (
        InterimSelector(strategy.run_directory, settings.selection, strategy.tell_selection) as interim,
        Recorder(strategy, None if settings.is_grid else interim.refresh) as recorder,
    ):
        gpu_problem = None
        if not settings.is_grid and not settings.address:
            gpu_problem = _train_frozen_in_driver(strategy, recorder)
        if strategy.has_work(RAY_START_SECONDS):
            gpu_problem = _train_on_ray(strategy, recorder) or gpu_problem
    return [f"The trials use the CPU, because the GPU is unusable. {gpu_problem}"] if gpu_problem else []


def _train_frozen_in_driver(strategy: SearchStrategy, recorder: Recorder) -> str | None:
    """Run the frozen candidates without waiting for Ray. Return why a GPU is unusable, if one is."""
    gpus_per_trial = strategy.settings.gpus_per_trial
    device = get_default_device(gpus_per_trial != 0)
    is_cpu = device.type == "cpu"
    if gpus_per_trial and is_cpu:  # Ray's workers use Apple's GPU, or else the cause is reported there.
        return None
    schedule_jobs(strategy, InProcessExecutor(device), recorder, 0 if is_cpu else 1, is_frozen_only=True)
    return find_cuda_problem() if gpus_per_trial is None and has_nvidia_gpu() else None


def _train_on_ray(strategy: SearchStrategy, recorder: Recorder) -> str | None:
    """Run the remaining jobs as Tune trials. Return why a GPU that Ray counts is unusable, if one is."""
    address = strategy.settings.address
    gpus_per_trial = strategy.settings.gpus_per_trial
    problem = None
    with connect_ray(address, strategy.run_directory.log_path, use_gpu=bool(gpus_per_trial)):
        # Ray reads its settings when it is imported, which `connect_ray` has done.
        from search.execution.ray.cluster import find_node_gpu_problem, wait_for_worker
        from search.execution.ray.executor import TuneExecutor

        if address and not wait_for_worker(gpus_per_trial, strategy.is_past_deadline):
            return None
        if gpus_per_trial != 0 and (problem := find_node_gpu_problem(is_cluster=bool(address))):
            if gpus_per_trial:
                raise InputError(f"--gpus-per-trial {gpus_per_trial:g} needs a usable GPU. {problem}")
            gpus_per_trial = 0
            logger.info(f"Note: The GPU is unusable. {problem}")
        schedule_jobs(strategy, TuneExecutor(), recorder, gpus_per_trial)
    return problem
