"""Run a search through `ray up` on three simulated hosts, and print its test score and each node's jobs.

    python -m tests.cluster.lab_search DATA OUTPUT_DIRECTORY [--budget 300s] [--config SETTINGS]

DATA holds train/ and test/. The run is OUTPUT_DIRECTORY/run, so the same command resumes. It needs root, the
packages of `make test-cluster`, and the weights from `ensemble-search fetch`, as the hosts have no route out.
"""

import argparse
import json
import re
import shlex
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from tests.cluster.lab import ADDRESSES, WORKER_ADDRESSES, create_lab

JOB_KINDS = "extract", "heads", "tune"
JOB_PATTERN = re.compile(rf"\b({'|'.join(JOB_KINDS)}) \S+ on (\S+) in [\d.]+ s")


def count_jobs(run_directory):
    """Return the number of finished jobs of each kind and node address."""
    return Counter(JOB_PATTERN.findall((run_directory / "ray.log").read_text()))


def run_search(data, output_directory, budget, settings_path):
    flags = ["data/train", "--test", "data/test", "--out", str(output_directory / "run"), "--address", "auto"]
    if budget:
        flags += ["--budget", budget]
    with tempfile.TemporaryDirectory() as disks, create_lab(Path(disks), output_directory) as lab:
        for model in Path(HF_HUB_CACHE).glob("models--timm--*"):
            lab.head.cache_model(model.name)
        shutil.copytree(data, lab.laptop.home / "data")
        if settings_path:
            settings_path.copy(lab.laptop.home / "data/settings.toml")
            flags += ["--config", "data/settings.toml"]
        lab.run_ray("rsync-up", "~/data/ data/")
        log_path = output_directory / "search.log"
        print(f"The workers have joined. The search writes to {log_path}.", flush=True)
        command = f"python -m search.run {shlex.join(flags)} >> {shlex.quote(str(log_path))} 2>&1"
        lab.run_ray("exec", shlex.quote(command), timeout_seconds=None)
        lab.run_ray("down", "--yes")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--budget", help="Default: that of a search.")
    parser.add_argument("--config", type=Path, help="A settings file. Default: a default search.")
    arguments = parser.parse_args()
    output_directory = arguments.output_directory.resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    run_search(arguments.data, output_directory, arguments.budget, arguments.config)

    ensemble = json.loads((output_directory / "run/ensemble.json").read_text())
    summary = "Test {metric}: {score:.3f} ({low:.3f} to {high:.3f}) on {samples:,} samples"
    print(summary.format(metric=ensemble["metric"], **ensemble["test"]))
    counts = count_jobs(output_directory / "run")
    names = {address: name for name, address in ADDRESSES.items()}
    for address in sorted({*WORKER_ADDRESSES.values(), *(address for _, address in counts)}):
        jobs = ", ".join(f"{counts[kind, address]} {kind}" for kind in JOB_KINDS)
        print(f"{address} ({names.get(address, 'driver')}): {jobs}")
    if not all(counts["extract", address] for address in WORKER_ADDRESSES.values()):
        sys.exit("A worker has extracted no shard.")


if __name__ == "__main__":
    main()
