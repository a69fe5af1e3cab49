"""`ensemble-search export`: write the files that prediction requires to a portable directory."""

from os import PathLike
from pathlib import Path
from typing import Annotated

import typer

from ensemble import load
from tasks.runtime import cli_options
from tasks.runtime.cli import run_cli_and_exit
from tasks.runtime.messages import result_logger
from tasks.runtime.text import format_count


def export_bundle(run: str | PathLike[str], out: str | PathLike[str], *, onnx: bool = False) -> None:
    """Write the ensemble of a run or bundle as the bundle `out`, including model.onnx if `onnx`."""
    # Imported here so that --help does not wait for Arrow and PyTorch.
    from ensemble.artifacts.bundle import check_replaceable, write_bundle
    from ensemble.artifacts.snapshot import read_snapshot
    from ensemble.inference.classifier import Classifier

    def add_onnx_model(bundle: Path) -> None:
        from ensemble.onnx.exporter import write_onnx

        write_onnx(bundle)

    def read_run(directory: Path) -> tuple[Classifier, dict[str, bytes]]:
        classifier = load(directory, gpu=False)
        paths = {
            path
            for models in classifier.models.values()
            for path in (*models.weights_paths, models.frozen_weights_path)
            if path
        }
        return classifier, {path.name: path.read_bytes() for path in paths}

    check_replaceable(Path(out))
    classifier, weights = read_snapshot(Path(run), read_run)
    write_bundle(
        Path(out),
        classifier.record,
        classifier.ensemble,
        weights,
        classifier.fingerprints,
        add_onnx_model if onnx else None,
    )


def main(
    run: Annotated[Path, typer.Argument(metavar="RUN|BUNDLE", description="A run directory or bundle.")],
    out: Annotated[Path, typer.Option(metavar="BUNDLE", description="A new directory or an earlier bundle.")],
    onnx: Annotated[bool, typer.Option("--onnx", description="Add model.onnx, for onnxruntime.")] = False,
    plugin: cli_options.PluginOption = None,
) -> None:
    """Write a bundle: the selected members' weights and preprocessing, for prediction on any machine."""
    from tasks.plugins import load_plugins

    load_plugins(plugin or ())
    bundle_directory = out.resolve()  # "." cannot be resolved after the export replaces it.
    export_bundle(run, out, onnx=onnx)
    member_count_text = format_count(len(load(bundle_directory, gpu=False).ensemble.members), "member")
    size_bytes = sum(file.stat().st_size for file in bundle_directory.rglob("*") if file.is_file())
    result_logger.info(
        f"Wrote {out}: {member_count_text}{' and model.onnx' if onnx else ''}, {size_bytes / 1e6:,.1f} MB"
    )


if __name__ == "__main__":
    run_cli_and_exit(main)
