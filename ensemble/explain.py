"""`ensemble-search explain`: show where the ensemble finds its evidence, and similar training samples."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ensemble import load
from tasks.discovery.layout import Layout
from tasks.runtime import cli_options
from tasks.runtime.cli import run_cli_and_exit
from tasks.runtime.errors import InputError
from tasks.runtime.messages import logger, result_logger
from tasks.runtime.text import format_count

MAX_SAMPLE_COUNT = 5000


@cli_options.add_layout_options(is_training=False)
def main(
    run: Annotated[Path, typer.Argument(metavar="RUN|BUNDLE", description="A run directory or bundle.")],
    data: Annotated[
        Path, typer.Argument(description="The samples to explain, in any form that predict takes.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIRECTORY", description="Gets index.html and its images.")],
    device: cli_options.DeviceOption = None,
    plugin: cli_options.PluginOption = None,
    **layout_options: Any,
) -> None:
    """Draw each sample's heat map for its predicted class, beside its nearest training samples."""
    # Imported here so that --help does not wait for PyTorch.
    from ensemble.explanation.gallery import INDEX_FILE, check_gallery_directory, write_gallery
    from ensemble.inference.new_data import list_new_samples
    from tasks.discovery.containers.staging import stage_containers
    from tasks.plugins import load_plugins

    if out.resolve().is_relative_to(data.resolve()):
        raise InputError(f"--out {out} lies inside the data, where it would be read as samples. Move it out.")
    check_gallery_directory(out)
    load_plugins(plugin or ())
    classifier = load(run, device=device)
    layout = Layout(**layout_options)
    with stage_containers():
        manifest = list_new_samples(data, layout, classifier.record)
        if len(manifest.samples) > MAX_SAMPLE_COUNT:
            raise InputError(
                f"{data} has {len(manifest.samples):,} samples; the limit is {MAX_SAMPLE_COUNT:,}. "
                "Give a directory or a sheet with fewer."
            )
        predictions = classifier.classify_manifest(manifest)
        for note in predictions.notes:
            logger.info(note)
        write_gallery(out, classifier, manifest, predictions)
    result_logger.info(f"Explained {format_count(len(predictions.ids), 'sample')}. Open {out / INDEX_FILE}")


if __name__ == "__main__":
    run_cli_and_exit(main)
