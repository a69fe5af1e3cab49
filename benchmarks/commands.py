"""The time and memory of the commands and of their main steps. Each benchmark prints a Markdown table.

    python -m benchmarks.commands scaling [--stacks 1437]
    python -m benchmarks.commands reading DATA [--rounds 3]
    python -m benchmarks.commands colorizing [--stacks 1437]
    python -m benchmarks.commands selection [--shapes 200x5000x7 ...] [--peer PYTHON]
    python -m benchmarks.commands driver [--trials 5000]

The project's modules are imported inside the functions, because the baseline of `reading` runs this file too.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from PIL import Image

SCALING_SETTINGS = """
colorizations = ["percentile", "means"]
folds = 2
recipe = { size = 48, epochs = 1, drop_stages = 2, test_poses = false }
"""
PEER_SCRIPT = """
import sys, timeit, numpy
from autogluon.core.metrics import get_metric
from autogluon.core.models.greedy_ensemble.ensemble_selection import EnsembleSelection
probabilities, labels = numpy.load(sys.argv[1]).values()
selection = EnsembleSelection(25, "multiclass", get_metric("f1_macro", "multiclass"))
print(timeit.timeit(lambda: selection.fit(list(probabilities), labels), number=1))
"""
FUSED_COLORIZATIONS = "percentile", "gaussian", "luma", "means", "hsvpp"


class CommandMeasurement(NamedTuple):
    seconds: float
    output: str
    peak_memory_bytes: int  # Summed over all processes, excluding file mappings; 0 without `measure_memory`.


def measure_command(module, *arguments, measure_memory=False):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    peak_bytes = 0
    with tempfile.TemporaryFile("w+") as stdout_file, tempfile.TemporaryFile("w+") as stderr_file:
        start_time = time.monotonic()
        with psutil.Popen(command, stdout=stdout_file, stderr=stderr_file) as process:
            while measure_memory and process.poll() is None:
                with suppress(psutil.Error, OSError):
                    peak_bytes = max(
                        peak_bytes, sum(map(_read_memory_bytes, [process, *process.children(recursive=True)]))
                    )
                time.sleep(1)
        seconds = time.monotonic() - start_time
        stdout_file.seek(0)
        stderr_file.seek(0)
        if process.returncode:
            sys.exit(stderr_file.read())
        return CommandMeasurement(seconds, stdout_file.read(), peak_bytes)


def _read_memory_bytes(process):
    """Return the proportional set size, on Linux. Shared memory, such as Ray's object store, counts once."""
    with open(f"/proc/{process.pid}/smaps_rollup") as lines:  # noqa: PTH123
        return sum(
            int(line.split()[1]) * 1024 for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem"))
        )


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles):
    print_row(*titles)
    print("|---|" + "---:|" * (len(titles) - 1))


def measure_each_command(directory, stack_count):
    from tasks.data.synthetic import render_shells

    data = render_shells(directory / "shells", stack_count, 48)
    run = directory / "run"
    (directory / "settings.toml").write_text(SCALING_SETTINGS)
    search_command = "search.run", data, "--out", run, "--config", directory / "settings.toml"
    first_run = measure_command(*search_command, measure_memory=True)
    commands = {
        "`run` again": search_command,
        "`check`": ("tasks.check", data),
        "`select`": ("ensemble.select", run),
        "`predict`": ("ensemble.predict", run, data, "--out", directory / "predictions.csv"),
        "`export`": ("ensemble.export", run, "--out", directory / "bundle"),
    }
    return {
        "`run`, s": first_run.seconds,
        **{f"{name}, s": measure_command(*command).seconds for name, command in commands.items()},
        "Peak memory of `run`, MB": first_run.peak_memory_bytes / 1e6,
        "Colorized arrays, MB": stack_count * 2 * 3 * 48**2 / 1e6,
    }


def measure_scaling(directory, stacks):
    """Each command on rendered stacks, and on ten times as many."""
    small = measure_each_command(directory / "small", stacks)
    large = measure_each_command(directory / "large", 10 * stacks)
    print_header("", f"{stacks:,} stacks", f"{10 * stacks:,} stacks", "ratio")
    for name in small:
        print_row(name, f"{small[name]:,.1f}", f"{large[name]:,.1f}", f"{large[name] / small[name]:.1f}")


def decode_with_pillow(path):
    with Image.open(path) as image:
        return np.asarray(image).size


def decode_all_files(_, data):
    """The baseline of `reading`: decode every PNG file with Pillow, on all cores."""
    paths = list(map(str, data.rglob("*.png")))
    with multiprocessing.Pool() as pool:
        pool.map(decode_with_pillow, paths, chunksize=128)
    print(len(paths))


def measure_reading(_, data, rounds):
    """`check` against a Pillow loop, on class directories of PNG files that are in the page cache."""
    for path in data.rglob("*.png"):
        path.read_bytes()
    print_header("files", "Pillow loop, s", "`check`, s", "ratio")
    for _ in range(rounds):
        baseline = measure_command("benchmarks.commands", "decoding", data)
        check = measure_command("tasks.check", data, "--json")
        report = json.loads(check.output)
        sample_count = report["samples"] + (report.get("test") or {}).get("samples", 0)
        if int(baseline.output) != sample_count:
            sys.exit(f"{data} has {int(baseline.output):,} PNG files but {sample_count:,} samples.")
        figures = baseline.seconds, check.seconds, check.seconds / baseline.seconds
        print_row(f"{sample_count:,}", *(f"{figure:.2f}" for figure in figures))


def create_linked_stacks(directory, stack_count):
    """Create stacks as hard links to at most 70 shells, because rendering is slower than the benchmark."""
    from tasks.data.synthetic import render_shells

    originals = sorted(render_shells(directory / "originals", min(stack_count, 70), 450).glob("*/*"))
    for index in range(stack_count):
        original = originals[index % len(originals)]
        stack_directory = directory / "shells" / original.parent.name / f"shell_{index:05}"
        stack_directory.mkdir(parents=True)
        for frame in original.iterdir():
            os.link(frame, stack_directory / frame.name)
    return directory / "shells"


def measure_colorizing(directory, stacks):
    """Reading and colorizing stacks of 16 × 450 × 450, against decoding alone, on all cores."""
    import imagecodecs

    from tasks.colorizations.builtin import colorize_dataset
    from tasks.data.dataset import load_dataset
    from tasks.data.resize import Shape
    from tasks.discovery.layout import Layout
    from tasks.discovery.scan import list_samples
    from tasks.runtime.resources import get_core_count

    def time_call(name, function, *arguments):
        start_time = time.monotonic()
        result = function(*arguments)
        print_row(name, f"{time.monotonic() - start_time:.1f}")
        return result

    def decode_in_threads(decode):  # Both decoders release the GIL.
        with ThreadPoolExecutor(get_core_count()) as executor:
            return sum(executor.map(decode, paths))

    data = create_linked_stacks(directory, stacks)
    paths = list(data.glob("*/*/*"))
    shape = Shape(224, "pad")
    print_header("step", "seconds")
    time_call("libpng alone", decode_in_threads, lambda path: imagecodecs.png_decode(path.read_bytes()).size)
    time_call("Pillow alone", decode_in_threads, decode_with_pillow)
    dataset = time_call("read and resize", lambda: load_dataset(list_samples(data, Layout()), [shape]))
    for name in *FUSED_COLORIZATIONS, "hsvpp_shuffled", "normals", "grayset":
        time_call(name, colorize_dataset, name, dataset.stacks[shape], dataset.encoding)


def measure_selection(directory, shapes, peer):
    """One selection (the median of five), and the whole `select` command, on simulated pools."""
    from timeit import repeat

    from scipy.special import softmax

    from ensemble.config import Selection
    from ensemble.selection.selector import select_members
    from tests.pools import Population, write_parquet

    print_header("members × samples × classes", "one selection, s", "`select`, s", "peak GB")
    path = directory / "pool.parquet"
    for shape in shapes:
        member_count, sample_count, class_count = map(int, shape.split("x"))
        pool = Population(member_count=member_count, class_count=class_count).draw_pool(sample_count)
        write_parquet(path, pool)
        seconds = statistics.median(repeat(lambda pool=pool: select_members(pool, Selection()), number=1))
        command = measure_command("ensemble.select", path, "--out", directory / "e.json", measure_memory=True)
        print_row(shape, f"{seconds:.3g}", f"{command.seconds:.3g}", f"{command.peak_memory_bytes / 1e9:.2f}")
        if peer and shape == shapes[0]:
            np.savez(directory / "pool.npz", softmax(pool.logits, axis=2), pool.labels)
            output = subprocess.check_output([peer, "-c", PEER_SCRIPT, directory / "pool.npz"])
            print_row(f"{shape}, AutoGluon", f"{float(output):.3g}", "", "")


def measure_driver(directory, trials):
    """The driver's cost per trial, early and late in a grid of trials that take no time."""
    from unittest.mock import patch

    from search.api import run_search
    from search.execution.ray.session import connect_ray
    from search.storage.run_directory import RunDirectory
    from tasks.runtime.cli import raise_gc_threshold

    measurements = []
    write_trial = RunDirectory.write_trial

    def write_and_measure(*arguments):
        write_trial(*arguments)
        measurements.append((time.monotonic(), time.process_time(), psutil.Process().memory_info().rss))

    raise_gc_threshold()
    images = np.random.default_rng(0).integers(256, size=(1437, 16, 16, 3), dtype=np.uint8)
    with connect_ray(None, directory / "ray.log"):
        from tests.trivial_worker import TrivialWorker

        with (
            patch("search.execution.ray.executor.Worker", TrivialWorker),
            patch.object(RunDirectory, "write_trial", write_and_measure),
            patch("search.pipeline.finalize_run"),
            patch.object(RunDirectory, "require_disk_space"),  # These trials store no weights.
        ):
            grid = {"backbones": ["resnet18"], "size": 16, "seeds": trials // 4, "folds": 4}
            run_search(images, directory / "run", labels=np.arange(len(images)) % 7, **grid)
    print_header("trials", "wall ms per trial", "driver's CPU ms per trial", "memory growth, kB per trial")
    for rows in np.array_split(np.arange(len(measurements)), 5):
        wall, cpu, memory = np.subtract(measurements[rows[-1]], measurements[rows[0]]) / (len(rows) - 1)
        span = f"{rows[0] + 1:,} to {rows[-1] + 1:,}"
        print_row(span, f"{wall * 1e3:.0f}", f"{cpu * 1e3:.0f}", f"{memory / 1e3:.0f}")


def main():
    parser = argparse.ArgumentParser()
    subparsers = parser.add_subparsers(required=True)

    def add_benchmark(name, function):
        subparser = subparsers.add_parser(name, help=function.__doc__)
        subparser.set_defaults(function=function)
        return subparser

    add_benchmark("scaling", measure_scaling).add_argument("--stacks", type=int, default=1437)
    reading = add_benchmark("reading", measure_reading)
    reading.add_argument("data", type=Path)
    reading.add_argument("--rounds", type=int, default=3)
    add_benchmark("decoding", decode_all_files).add_argument("data", type=Path)
    add_benchmark("colorizing", measure_colorizing).add_argument("--stacks", type=int, default=1437)
    selection = add_benchmark("selection", measure_selection)
    selection.add_argument("--shapes", nargs="+", default=["200x5000x7", "2x30000x500", "1000x30000x10"])
    selection.add_argument("--peer", help="A Python that has autogluon.core, to time on the first shape.")
    add_benchmark("driver", measure_driver).add_argument("--trials", type=int, default=5000)
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as directory:
        options.pop("function")(Path(directory), **options)


if __name__ == "__main__":
    main()
