"""Test scores and wall times of the search and of two baseline scripts, as whole commands.

    python -m benchmarks.suite OUTPUT_DIRECTORY DATA... [--tools probe statistics 75s 300s]

Each DATA directory holds train/ and test/. A tool is a baseline of `benchmarks.suite_baselines`, or a budget
for the search. Finished measurements stay in OUTPUT_DIRECTORY, so the same command resumes. Download the
weights first, with `ensemble-search fetch`.
"""

import argparse
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import f1_score

from benchmarks.commands import measure_command

BASELINES = "probe", "statistics", "resnet"
SCRIPTS = "probe", "statistics"  # Errors are relative to the better of these two.
# The public data sets name a sample's group before two underscores, or as a patient number.
GROUP_PATTERNS = r"([^/]+)__", r"/(C\d+)"
# The networks of the baselines take three bands. The search gets all of them.
RGB_BANDS = {"eurosat": (3, 2, 1), "marine": (3, 2, 1), "wheat_multispectral": (2, 1, 0), "jurkat": (0, 1, 2)}
BOOTSTRAP_DRAWS = 300


def measure_tool(tool, data, run_directory):
    """Run `tool` unless it has finished before, and return its wall time in seconds."""
    seconds_path = run_directory.with_suffix(".seconds")
    if not seconds_path.exists():
        shutil.rmtree(run_directory, ignore_errors=True)  # A resumed search would have had extra time.
        train, test = data / "train", data / "test"
        if tool in BASELINES:
            bands = (
                ["--bands", *RGB_BANDS[data.name]] if data.name in RGB_BANDS and tool != "statistics" else []
            )
            command = ["benchmarks.suite_baselines", tool, train, test, run_directory, *bands]
        else:
            ids = [path.relative_to(train).as_posix() for path in train.glob("*/*")]
            patterns = [
                pattern for pattern in GROUP_PATTERNS if all(re.search(pattern, name) for name in ids)
            ]
            command = ["search.run", train, "--test", test, "--out", run_directory, "--budget", tool]
            command += ["--groups", patterns[0]] if patterns else []
        seconds_path.write_text(f"{measure_command(*command).seconds:.1f}")
    return float(seconds_path.read_text())


def read_predictions(run_directory):
    """Return the labels and the predictions, in the order of the sample ids."""
    table = pd.read_csv(run_directory / "test.csv", dtype=str, keep_default_na=False).sort_values("sample")
    return table["sample"].str.split("/").str[0].to_numpy(str), table["prediction"].to_numpy(str)


def compute_difference_error(labels, predictions, reference):
    """Return the standard error of the paired difference in macro F1, by a bootstrap over samples."""
    rng = np.random.default_rng(0)
    differences = [
        np.subtract(
            *(
                f1_score(labels, values, average="macro", sample_weight=weights)
                for values in (predictions, reference)
            )
        )
        for weights in rng.standard_exponential((BOOTSTRAP_DRAWS, len(labels)))
    ]
    return np.std(differences)


def print_table(output_directory, names, tools):
    print(f"| data | {' | '.join(tools)} |\n|---|{'---:|' * len(tools)}")
    error_ratios = {tool: [] for tool in tools}
    for name in names:
        runs = {tool: output_directory / f"{name}-{tool}" for tool in tools}
        results = {tool: read_predictions(run) for tool, run in runs.items()}
        scores = {tool: f1_score(*result, average="macro") for tool, result in results.items()}
        script = max(scores.keys() & SCRIPTS, key=scores.get, default=None)
        cells = []
        for tool, run in runs.items():
            cell = f"{scores[tool]:.3f}"
            if script:
                error_ratios[tool].append((1 - scores[tool]) / (1 - scores[script]))
            if script and tool not in SCRIPTS:
                cell += f" ± {compute_difference_error(*results[tool], results[script][1]):.3f}"
            cells.append(f"{cell} in {float(run.with_suffix('.seconds').read_text()):.0f} s")
        print(f"| {name} | {' | '.join(cells)} |")
    if script:
        means = (f"{np.mean(ratios):.2f}" for ratios in error_ratios.values())
        print(f"| mean of (1 − F1) / the better script's | {' | '.join(means)} |")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--tools", nargs="+", default=[*SCRIPTS, "75s", "300s"])
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"  # A request would add the network's latency to the times.
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    for tool in arguments.tools:
        for data in arguments.data:
            seconds = measure_tool(tool, data, arguments.output_directory / f"{data.name}-{tool}")
            print(f"{data.name}, {tool}: {seconds:.0f} s", flush=True)
    print_table(arguments.output_directory, [data.name for data in arguments.data], arguments.tools)


if __name__ == "__main__":
    main()
