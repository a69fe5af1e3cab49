"""`python -m search.run`: train candidates on labelled images and select an ensemble."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from ensemble.config import MetricName
from search.api import UnfinishedError, run_search
from search.config.settings import ANY_BACKBONE, read_settings
from tasks.runtime import cli_options
from tasks.runtime.cli import run_cli_and_exit
from tasks.runtime.errors import InputError
from tasks.runtime.messages import logger

DEMO_CONFIG = Path(__file__).with_name("demo.toml")
DEMO_SAMPLE_COUNT = 560
DEMO_SIZE = 64


@cli_options.add_layout_options(is_training=True)
def main(
    out: Annotated[
        str, Option(metavar="RUN", description="The run directory. Repeat the command to resume.")
    ],
    data: Annotated[
        str | None,
        typer.Argument(
            description="A directory of class directories, a sheet, or a zip, .npz or Parquet file."
        ),
    ] = None,
    demo: Annotated[bool, Option("--demo", description="Run a small grid on synthetic shells.")] = False,
    budget: Annotated[
        str | None, Option(description="Wall time, such as 90s or 2h. Default for a search: 10m.")
    ] = None,
    preset: Annotated[str | None, Option(description="A paper's experiment: foraminifera or roenet.")] = None,
    config: Annotated[Path | None, Option(description="A TOML file of settings. Flags override it.")] = None,
    colorizations: Annotated[str | None, Option(metavar="A,B", description="Run a grid over these.")] = None,
    backbones: Annotated[str | None, Option(metavar="A,B", description="Run a grid over these.")] = None,
    seeds: Annotated[int | None, Option(description="Seeds for each grid point. Default: 1.")] = None,
    folds: Annotated[
        int | None, Option(description="Fold count. Default: 4 in a grid, 3 in a search.")
    ] = None,
    epochs: Annotated[int | None, Option(description="Epochs of every fine-tuned network.")] = None,
    size: Annotated[int | None, Option(metavar="PX", description="The input size of every network.")] = None,
    weights: Annotated[
        list[str] | None,
        Option(metavar="[BACKBONE=]FILE", description="Pretrained weights, instead of a download."),
    ] = None,
    test: Annotated[
        str | None, Option(metavar="DATA", description="Score the final ensemble on this data.")
    ] = None,
    test_images: Annotated[
        Path | None,
        Option(metavar="DIR", description="The image directory of a test table. Default: --images."),
    ] = None,
    covariates: Annotated[
        str | None,
        Option(metavar="A,B", description="Columns of the sheet to use as inputs, beside the images."),
    ] = None,
    metric: Annotated[MetricName | None, Option(description="Default: f1_macro.")] = None,
    order: cli_options.OrderOption = None,
    unit: cli_options.UnitOption = None,
    positive: cli_options.PositiveOption = None,
    sensitivity: cli_options.TargetRateOption = None,
    specificity: cli_options.TargetRateOption = None,
    max_members: Annotated[int | None, Option(description="Keep at most this many members.")] = None,
    max_ms: Annotated[float | None, Option(description="Predict in at most this many ms per sample.")] = None,
    distill: Annotated[
        bool | None, Option("--distill", description="Also distill the ensemble into one small network.")
    ] = None,
    seed: Annotated[int | None, Option(description="The seed of the folds and of the first network.")] = None,
    allow_removal: Annotated[
        bool | None,
        Option(
            "--allow-removal", description="Update the run although a class has lost most of its samples."
        ),
    ] = None,
    gpus_per_trial: Annotated[
        float | None, Option(description="The GPU fraction of a trial; 0 for the CPU.")
    ] = None,
    address: Annotated[
        str | None, Option(description="Join this Ray cluster. Default: $RAY_ADDRESS.")
    ] = None,
    plugin: cli_options.PluginOption = None,
    **layout_options: Any,
) -> None:
    """Train candidates out of fold, and select the best ensemble of them.

    Naming colorizations or backbones runs that grid. Naming neither searches within the budget.
    DATA and RUN may be s3:// or gs:// addresses.
    """
    flags = {
        name: value
        for name, value in locals().items()
        if name not in ("out", "data", "demo", "config", "plugin", "layout_options")
    } | layout_options
    if demo and (data or preset or config or "://" in out):
        raise InputError(
            "--demo provides the data and settings. Omit DATA, --preset and --config, and give a local --out."
        )
    if weights:
        pairs = [("", text) if Path(text).exists() else text.partition("=")[::2] for text in weights]
        flags["weights"] = dict((name, file) if file else (ANY_BACKBONE, name) for name, file in pairs)
    if demo:
        from search.storage.output_checks import check_run_outputs
        from tasks.data.synthetic import render_shells

        check_run_outputs(Path(out), read_settings(None, DEMO_CONFIG, {}), bool(test))
        logger.info(
            f"The demo's {DEMO_SAMPLE_COUNT} shells are synthetic: rendered height maps under 16 lights."
        )
        data = str(render_shells(Path(out, "synthetic-shells"), DEMO_SAMPLE_COUNT, DEMO_SIZE))
    if data is None:
        raise InputError("DATA is missing. Give a directory of class directories or a sheet, or --demo.")
    if plugin:
        from tasks.plugins import load_plugins

        load_plugins(plugin)
    try:
        run_search(data, out, config=DEMO_CONFIG if demo else config, **flags)
    except UnfinishedError as error:
        logger.info(str(error))
        raise typer.Exit(1) from error


if __name__ == "__main__":
    run_cli_and_exit(main)
