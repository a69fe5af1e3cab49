"""`python -m benchmarks.prediction RUN DATA`: images per second and F1 of each prediction backend.

The ensemble, and RUN/distilled if there is one, run in PyTorch and as ONNX graphs. Each starts from
resized stacks in memory, with its weights loaded; reading the files is timed separately. DATA needs labels.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.metrics import f1_score

import ensemble
from ensemble.arrays import Floats
from ensemble.artifacts.paths import ONNX_FILE
from ensemble.export import export_bundle
from ensemble.onnx.exporter import get_input_name
from tasks.data.dataset import Dataset, load_dataset
from tasks.discovery.layout import Layout
from tasks.discovery.scan import list_samples
from tasks.runtime.resources import get_core_count


def create_onnx_predictor(bundle: Path, dataset: Dataset, batch_size: int) -> Callable[[], Floats]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_core_count()
    session = onnxruntime.InferenceSession(bundle / ONNX_FILE, options, ["CPUExecutionProvider"])

    def predict_batch(start: int) -> Floats:
        rows = slice(start, start + batch_size)
        feed = {
            get_input_name(shape): stacks[rows].astype(np.float32) for shape, stacks in dataset.stacks.items()
        }
        return session.run(None, feed)[0]

    return lambda: np.concatenate(list(map(predict_batch, range(0, len(dataset.ids), batch_size))))


def time_call[T](function: Callable[[], T]) -> tuple[float, T]:
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


def measure_backends(name: str, directory: Path, arguments: argparse.Namespace) -> None:
    classifier = ensemble.load(directory, gpu=arguments.gpu)
    encoding = classifier.record.encoding
    manifest = list_samples(arguments.data, Layout(), encoding=encoding)
    read_seconds, dataset = time_call(
        partial(load_dataset, manifest, classifier.shapes, reference_encoding=encoding)
    )
    sample_count = len(dataset.ids)
    print(f"| {name}, reading files | {sample_count / read_seconds:,.0f} | | |", flush=True)

    reference = classifier.classify_dataset(dataset).probabilities  # Also loads the weights.
    with tempfile.TemporaryDirectory() as bundle:
        export_bundle(directory, bundle, onnx=True)
        predictors = {
            "PyTorch": partial(compute_probabilities, classifier, dataset),
            "ONNX": create_onnx_predictor(Path(bundle), dataset, arguments.batch),
        }
        for backend, predict in predictors.items():
            seconds, probabilities = zip(*(time_call(predict) for _ in range(arguments.rounds)), strict=True)
            score = f1_score(dataset.labels, classifier.classes_[probabilities[0].argmax(1)], average="macro")
            images_per_second = sample_count / statistics.median(seconds)
            max_difference = np.abs(probabilities[0] - reference).max()
            print(
                f"| {name}, {backend} | {images_per_second:,.0f} | {score:.4f} | {max_difference:.0e} |",
                flush=True,
            )


def compute_probabilities(classifier, dataset):
    return classifier.classify_dataset(dataset).probabilities


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=3, help="Timed repetitions; the median is reported.")
    parser.add_argument("--batch", type=int, default=16, help="Samples per onnxruntime call.")
    parser.add_argument(
        "--gpu", action="store_true", help="Run PyTorch on the GPU. ONNX always uses the CPU."
    )
    arguments = parser.parse_args()
    print(f"{get_core_count()} cores\n")
    print("| | images/s | macro F1 | largest difference from PyTorch |\n|---|---|---|---|")
    measure_backends("ensemble", arguments.run, arguments)
    if (distilled := arguments.run / "distilled").is_dir():
        measure_backends("distilled", distilled, arguments)


if __name__ == "__main__":
    main()
