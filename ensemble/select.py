"""`ensemble-search select`: select an ensemble from a run or a pool."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ensemble.artifacts.output_checks import check_not_bundle
from ensemble.artifacts.paths import (
    ENSEMBLE_FILE,
    LABEL_ERRORS_FILE,
    REPORT_FILE,
    RUN_FILE,
    STUDENT_DIRECTORY,
    TEST_SAMPLES_FILE,
)
from ensemble.artifacts.schema import Ensemble, Student, carry_over_test_score, read_ensemble, write_ensemble
from ensemble.artifacts.student_versions import replace_ensemble, warn_of_dropped_options
from ensemble.config import Method, MetricName, Selection
from tasks.io.atomic import check_output
from tasks.runtime import cli_options
from tasks.runtime.cli import run_cli_and_exit
from tasks.runtime.errors import InputError
from tasks.runtime.messages import logger


def main(
    source: Annotated[
        Path, typer.Argument(metavar="RUN|POOL", description="A run directory, or a Parquet or CSV pool.")
    ],
    out: Annotated[
        Path | None, typer.Option(description="Default: ensemble.json, in the run if there is one.")
    ] = None,
    method: Annotated[Method | None, typer.Option(description="Default: the run's, or diverse.")] = None,
    metric: Annotated[MetricName | None, typer.Option(description="Default: the run's, or f1_macro.")] = None,
    order: cli_options.OrderOption = None,
    unit: cli_options.UnitOption = None,
    positive: cli_options.PositiveOption = None,
    sensitivity: cli_options.TargetRateOption = None,
    specificity: cli_options.TargetRateOption = None,
    max_members: Annotated[
        int | None, typer.Option(ge=1, description="Keep at most this many members.")
    ] = None,
    max_ms: Annotated[
        float | None,
        typer.Option(description="Latency limit in ms per sample. inf removes the run's limit."),
    ] = None,
) -> None:
    """Select an ensemble from out-of-fold predictions, and estimate its score on new samples."""
    # Imported here so that --help does not wait for NumPy and Arrow.
    from ensemble.artifacts.run_record import read_run_record
    from ensemble.pool.readers import read_pool
    from ensemble.report.console import print_summary
    from ensemble.selection.build import build_ensemble

    is_run = (source / RUN_FILE).is_file()
    record = read_run_record(source) if is_run else None
    defaults = record.selection if record else Selection()
    overrides = {"method": method, "metric": metric, "max_members": max_members}
    changes: dict[str, object] = {name: value for name, value in overrides.items() if value}
    if order is not None:
        changes["order"] = tuple(name.strip() for name in order.split(","))
    if unit is not None:
        changes["unit"] = None if unit in ("", "none") else unit
    if (positive, sensitivity, specificity) != (None, None, None):
        positive = positive or defaults.positive
        changes |= {"positive": positive, "sensitivity": sensitivity, "specificity": specificity}
    selection = defaults.model_copy(update=changes)
    if max_ms is not None:
        if not max_ms > 0:
            raise InputError(f"--max-ms is {max_ms:g}; expected a number of milliseconds above 0.")
        if not is_run:
            raise InputError(
                f"--max-ms needs the times that a search measures, and {source} is not a run "
                "directory. Pass the run directory, or bound a pool with --max-members."
            )
        selection = selection.model_copy(update={"max_ms": max_ms if max_ms < math.inf else None})
    default_path = source / ENSEMBLE_FILE if is_run else Path(ENSEMBLE_FILE)
    out = out or default_path
    if out.is_dir() or out.resolve() == source.resolve():
        raise InputError(f"--out {out} is a directory or the pool itself. Pass a file such as ensemble.json.")
    replaces_run_ensemble = is_run and out.resolve() == default_path.resolve()
    check_not_bundle(out.parent)
    if not replaces_run_ensemble and out.name == ENSEMBLE_FILE and out.with_name(RUN_FILE).exists():
        raise InputError(f"--out {out} is the ensemble of another run. Choose another output path.")
    check_output(default_path if replaces_run_ensemble else out, "ensemble")
    if replaces_run_ensemble:
        check_output(source / REPORT_FILE, "report")
        check_output(source / LABEL_ERRORS_FILE, "mistakes")
        check_output(source / STUDENT_DIRECTORY / ENSEMBLE_FILE, "ensemble")

    pool = replace(read_pool(source), timing=record.timing if record else None)
    ensemble = build_ensemble(pool, selection, record.steered if record else ())
    if replaces_run_ensemble:
        warn_of_dropped_options(source, selection)
    previous = read_ensemble(default_path) if is_run and default_path.exists() else None
    if previous and replaces_run_ensemble and _needs_rescoring(source, previous, ensemble):
        # Imported here so that only this case waits for PyTorch.
        from ensemble.inference.stored_test import replace_and_rescore

        ensemble = replace_and_rescore(source, previous, ensemble)
    else:
        if previous:
            ensemble = carry_over_test_score(previous, ensemble)
        if replaces_run_ensemble:
            replace_ensemble(source, ensemble)
        else:
            write_ensemble(out, ensemble)
    findings = []
    if is_run:
        # Imported here so that selection from a pool does not wait for Matplotlib.
        from ensemble.report.guidance import list_findings

        findings = list_findings(source, pool, ensemble)
    print_summary(ensemble, pool, record, findings)
    logger.info(f"Wrote {out}")
    if replaces_run_ensemble:
        from ensemble.report.page import write_report

        write_report(source, pool, ensemble, findings)
        logger.info(f"Wrote {source / REPORT_FILE}")


def _needs_rescoring(run: Path, previous: Ensemble | Student, ensemble: Ensemble) -> bool:
    """Return whether the test score of `previous` is outdated, and `run` lists its test samples."""
    return bool(previous.test) and not ensemble.is_equivalent(previous) and (run / TEST_SAMPLES_FILE).exists()


if __name__ == "__main__":
    run_cli_and_exit(main)
