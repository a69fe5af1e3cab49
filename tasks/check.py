"""`ensemble-search check`: summarize the data and report every problem that would stop a run."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from tasks.discovery.layout import Layout
from tasks.io.atomic import check_output
from tasks.runtime import cli_options
from tasks.runtime.cli import run_cli_and_exit
from tasks.runtime.errors import InputError
from tasks.runtime.messages import result_logger


@cli_options.add_layout_options(is_training=True)
def main(
    data: Annotated[
        Path,
        typer.Argument(
            description="A directory of class directories, a sheet, or a zip, .npz or Parquet file."
        ),
    ],
    pictures: Annotated[
        Path | None,
        typer.Option(metavar="FILE.png", description="Draw samples of each class in each colorization."),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", description="Print JSON, with nothing shortened.")
    ] = False,
    **layout_options: Any,
) -> None:
    """Read all of DATA as a run would. Exit with status 2 if a run would fail on it."""
    from tasks.diagnostics.summary import summarize_data
    from tasks.discovery.containers.staging import stage_containers
    from tasks.discovery.scan import create_input_error

    if pictures and pictures.suffix.lower() != ".png":
        raise InputError(f"--pictures {pictures} must end in .png.")
    if pictures:
        check_output(pictures, "preview")
        if data.resolve() in pictures.resolve().parent.parents:
            raise InputError(f"--pictures {pictures} would be read as a sample. Write it outside {data}.")
    layout = Layout(**layout_options)
    with stage_containers():
        summary = summarize_data(data, layout)
        if as_json:
            result_logger.info(json.dumps(summary.to_json(), indent=2))
        elif summary.train:
            result_logger.info(summary.format_text())
        if pictures and summary.manifest and summary.train:
            from tasks.diagnostics.preview import write_preview

            write_preview(summary.manifest, summary.train, pictures)
    if summary.problems:
        raise create_input_error(summary.problems)


if __name__ == "__main__":
    run_cli_and_exit(main)
