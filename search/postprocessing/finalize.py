"""The final steps of a run: select the ensemble, score it, write the report and distill."""

from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

from ensemble.artifacts.columns import write_columns
from ensemble.artifacts.paths import (
    COLUMNS_FILE,
    ENSEMBLE_FILE,
    LOGITS_DIRECTORY,
    PAPER_FILE,
    REPORT_FILE,
    THUMBNAILS_FILE,
)
from ensemble.artifacts.schema import FORMAT, Ensemble, carry_over_test_score, read_ensemble, write_ensemble
from ensemble.artifacts.student_versions import replace_ensemble
from ensemble.inference.classifier import Classifier
from ensemble.pool.readers import read_pool
from ensemble.report.console import print_summary
from ensemble.report.guidance import list_findings
from ensemble.report.member_methods import read_selected_candidates
from ensemble.report.page import write_report
from ensemble.report.paper import MembersByColorization, format_paper_tables
from search.config.settings import Settings
from search.postprocessing.distillation import distill_ensemble
from search.postprocessing.guidance import compute_guidance
from search.postprocessing.holdout import score_test
from search.postprocessing.large_thumbnails import render_large_thumbnails
from search.postprocessing.latency import LatencyProfiler, record_latencies
from search.postprocessing.selection import select_ensemble
from search.postprocessing.thumbnails import write_thumbnails
from search.storage.backbone_store import BackboneStore
from search.storage.run_directory import RunDirectory, list_trial_files
from search.strategies.cost_model import CostModel
from tasks.data.dataset import Dataset
from tasks.discovery.scan import Manifest
from tasks.io.atomic import write_atomic
from tasks.io.output_kinds import tag_text
from tasks.runtime.device import get_default_device
from tasks.runtime.errors import InputError
from tasks.runtime.messages import logger, result_logger


def finalize_run(
    run_directory: RunDirectory,
    settings: Settings,
    backbone_store: BackboneStore,
    cost_model: CostModel,
    manifest: Manifest,
    test: Dataset | None,
) -> None:
    """Select the ensemble from the completed trials, and write every output that depends on it."""
    ensemble_path = run_directory.path / ENSEMBLE_FILE
    dataset = run_directory.data.dataset
    use_gpu = settings.gpus_per_trial != 0
    profiler = LatencyProfiler(dataset, get_default_device(use_gpu))
    if settings.max_ms or settings.distill:
        record_latencies(run_directory, profiler)
    previous = read_ensemble(ensemble_path) if ensemble_path.exists() else None
    has_current_results = _has_current_results(run_directory.path)
    if has_current_results and isinstance(previous, Ensemble) and _was_selected_with(previous, settings):
        pool = replace(read_pool(run_directory.path), timing=run_directory.record.timing)
        ensemble = previous
    else:
        pool, ensemble = select_ensemble(run_directory, settings.selection)
        if previous and not test:
            ensemble = carry_over_test_score(previous, ensemble)
    replace_ensemble(run_directory.path, ensemble)
    load_classifier = cache(lambda: Classifier(run_directory.path, profiler.device))
    if test:
        logger.info(f"Classifying {len(test.ids):,} test samples")
        predictions = load_classifier().classify_dataset(
            test, use_feature_store=len(test.ids) <= len(pool.samples)
        )
        write_columns(run_directory.path, test, dataset.description, "test")
        ensemble = ensemble.model_copy(update=score_test(load_classifier(), predictions))
        write_ensemble(ensemble_path, ensemble)
    run_directory.update_record(
        guidance=compute_guidance(run_directory, pool, ensemble, backbone_store, profiler.device)
    )
    findings = list_findings(run_directory.path, pool, ensemble)
    print_summary(ensemble, pool, run_directory.record, findings)
    if not ensemble.ms:
        _print_prediction_rate(run_directory, ensemble, cost_model)
    if settings.ensembles or settings.positive or settings.preset:
        columns = _build_paper_columns(run_directory, settings, dataset.median_side)
        tables = format_paper_tables(pool, columns, settings.ensembles, settings.positive, settings.selection)
        write_atomic(run_directory.path / PAPER_FILE, tag_text(tables, "paper"))
        result_logger.info(f"The tables are in {run_directory.store.location}/{PAPER_FILE}")
    if not (previous and previous.is_equivalent(ensemble) and has_current_results):
        try:
            thumbnails = render_large_thumbnails(load_classifier(), manifest, pool)
        except InputError as error:
            logger.info(f"Note: The report has no heat maps. {error}")
            thumbnails = []
        write_thumbnails(run_directory.path, dataset, pool, ensemble, thumbnails)
    write_report(run_directory.path, pool, ensemble, findings)
    result_logger.info(f"The report is in {run_directory.store.location}/{REPORT_FILE}")
    if settings.distill:
        run_directory.store.sync_changes()  # Persist the ensemble in case distillation fails.
        distill_ensemble(run_directory, pool, ensemble, settings, backbone_store, profiler, test)


def _print_prediction_rate(run_directory: RunDirectory, ensemble: Ensemble, cost_model: CostModel) -> None:
    candidates = read_selected_candidates(run_directory.path, ensemble, run_directory.record.folds)
    if rate := cost_model.estimate_prediction_rate(candidates):
        device = "one GPU" if cost_model.allocation.gpus else "this machine"
        result_logger.info(
            f"The ensemble classifies about {float(f'{rate:.2g}'):g} samples a second on {device}. "
            "--max-ms or --distill gives a faster model."
        )


def _has_current_results(directory: Path) -> bool:
    """Return whether a command has reached its report since the trials or the sheet's cells last changed."""
    path = directory / THUMBNAILS_FILE
    sources = directory / LOGITS_DIRECTORY, *directory.glob(COLUMNS_FILE), *list_trial_files(directory)
    return path.exists() and all(source.stat().st_mtime_ns < path.stat().st_mtime_ns for source in sources)


def _was_selected_with(ensemble: Ensemble, settings: Settings) -> bool:
    """Return whether selecting again would give `ensemble`. Latencies may have been measured since."""
    has_same_settings = ensemble.selection == settings.selection
    return has_same_settings and ensemble.format == FORMAT and not (settings.max_ms or settings.distill)


def _build_paper_columns(
    run_directory: RunDirectory, settings: Settings, side: int
) -> dict[str, MembersByColorization]:
    """Return the members of each backbone × recipe × head, by colorization and sorted by seed."""
    recipe_names = {recipe: name for name, recipe in settings.get_named_recipes(side).items()}
    columns: dict[str, MembersByColorization] = defaultdict(lambda: defaultdict(list))
    for candidate in sorted(
        run_directory.list_complete_candidates(),
        key=lambda candidate: (candidate.backbone, candidate.seed, candidate.name),
    ):
        recipe = recipe_names.get(candidate.recipe, candidate.variant)
        for head, member in candidate.members.items():
            title_parts = candidate.backbone, recipe, head if len(candidate.members) > 1 else ""
            columns[" ".join(filter(None, title_parts))][candidate.colorization].append(member)
    return columns
