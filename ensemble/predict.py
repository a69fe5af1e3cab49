"""`ensemble-search predict`: classify new samples with the ensemble of a run or bundle."""

import math
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from ensemble import load
from tasks.discovery import layout
from tasks.io.atomic import check_output
from tasks.io.output_kinds import OutputKind
from tasks.runtime import cli_options
from tasks.runtime.cli import run_cli_and_exit
from tasks.runtime.errors import InputError
from tasks.runtime.messages import logger


@cli_options.add_layout_options(is_training=False)
def main(
    run: Annotated[Path, typer.Argument(metavar="RUN|BUNDLE", description="A run directory or bundle.")],
    data: Annotated[
        Path,
        typer.Argument(
            description="A sample, a directory of samples or classes, a sheet, or a zip or .npz file."
        ),
    ],
    out: Annotated[Path, typer.Option(description="The CSV file to write.")] = Path("predictions.csv"),
    by: Annotated[
        str | None,
        typer.Option(
            metavar="REGEX|COLUMN",
            description="Count classes per group: a pattern in the sample id, or a sheet column.",
        ),
    ] = None,
    min_confidence: Annotated[
        float | None,
        typer.Option(metavar="P", description="Mark samples below this probability for manual review."),
    ] = None,
    coverage: Annotated[
        float | None,
        typer.Option(
            metavar="P", description="Add a set of classes that holds the true one with this probability."
        ),
    ] = None,
    unit: cli_options.UnitOption = None,
    device: cli_options.DeviceOption = None,
    plugin: cli_options.PluginOption = None,
    **layout_options: Any,
) -> None:
    """Write each sample's class and calibrated probabilities. Labelled data is also scored."""
    if min_confidence is not None and not 0 <= min_confidence <= 1:
        raise InputError(f"--min-confidence is {min_confidence:g}. Give a probability, such as 0.9.")
    if coverage is not None and not 0 < coverage < 1:
        raise InputError(f"--coverage is {coverage:g}. Give a probability below 1, such as 0.95.")
    _check_output_path(out, data, "predictions")
    counts_path = out.with_name(f"{out.stem}-counts.csv")
    proportions_path = out.with_name(f"{out.stem}-proportions.csv")
    if by:
        _check_output_path(counts_path, data, "counts")
        _check_output_path(proportions_path, data, "proportions")

    # Imported here so that --help does not wait for NumPy and PyTorch.
    from ensemble.inference.counts import write_counts, write_proportions
    from ensemble.prediction_output import print_scores, write_samples
    from ensemble.uncertainty.conformal import compute_prediction_sets
    from tasks.plugins import load_plugins

    load_plugins(plugin or ())
    classifier = load(run, device=device)
    validation = getattr(classifier.ensemble, "validation", None)
    no_validation_cause = (
        f"{run} has no out-of-fold predictions. A distilled network has none; for an ensemble of an earlier "
        "version, run `ensemble-search select` on its run"
    )
    if coverage and not validation:
        raise InputError(f"--coverage is unavailable: {no_validation_cause}.")
    if coverage and validation and coverage > (limit := 1 - 1 / (len(validation.label_probabilities) + 1)):
        raise InputError(
            f"--coverage is {coverage:g}, but the run supports at most {math.floor(limit * 1e4) / 1e4:g}."
        )
    if not device:
        _warn_of_unusable_gpu()
    data_layout = layout.Layout(groups=by, **layout_options)
    sample_predictions = classifier.classify(data, data_layout, unit)
    predictions = sample_predictions.merge_units()
    for note in predictions.notes:
        logger.info(note)
    sets = None
    if coverage and validation:
        sets = compute_prediction_sets(predictions.probabilities, validation.label_probabilities, coverage)
    write_samples(out, classifier, predictions, bool(by), min_confidence, sets)
    print_scores(classifier, sample_predictions, min_confidence, sets)
    if by:
        write_counts(counts_path, predictions, min_confidence)
        write_proportions(proportions_path, predictions, validation)
        if not validation:
            logger.info(f"Note: There are no corrected proportions: {no_validation_cause}.")


def _warn_of_unusable_gpu() -> None:
    from tasks.runtime.cuda_support import find_cuda_problem, has_nvidia_gpu

    if has_nvidia_gpu() and (problem := find_cuda_problem()):
        logger.info(f"Note: Prediction uses the CPU, because the GPU is unusable. {problem}")


def _check_output_path(out: Path, data: Path, kind: OutputKind) -> None:
    """Raise InputError if `out` cannot be written. Called before prediction, which may take hours."""
    if out.is_dir() or out.resolve() == data.resolve():
        raise InputError(
            f"{out} is a directory or the input data. Set --out to a file such as predictions.csv."
        )
    if out.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet", ".tsv", ".json"):
        raise InputError(f"Predictions are written as CSV, so give --out {out.with_suffix('.csv')}.")
    directory = next(parent for parent in out.absolute().parents if parent.exists())
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise InputError(
            f"{out} cannot be written, since {directory} is not a writable directory. Change --out."
        )
    check_output(out, kind)


if __name__ == "__main__":
    run_cli_and_exit(main)
