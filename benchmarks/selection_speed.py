"""Selection time, compared with AutoGluon and on pools of many members or many classes.

OMP_NUM_THREADS=1 python -m benchmarks.selection_speed [PEER_PYTHON]
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
import typer
from scipy.special import softmax

from ensemble.config import Selection
from ensemble.pool.pool import Pool
from ensemble.selection.selector import select_members
from tasks.runtime.cli import run_cli
from tasks.runtime.messages import result_logger
from tests.pools import Population, write_parquet

PEER_SHAPE = 200, 5000, 7  # members, samples, classes


def time_peer_selection(python: Path, pool: Pool, directory: Path) -> list[float]:
    np.savez(directory / "pool.npz", probabilities=softmax(pool.logits, axis=2), labels=pool.labels)
    command = [python, "-P", Path(__file__).with_name("selection_peer.py"), directory / "pool.npz"]
    return [float(seconds) for seconds in subprocess.check_output(list(map(str, command))).split()]


def time_selection(pool: Pool) -> list[float]:
    wall = time.perf_counter()
    cpu = time.process_time()
    select_members(pool, Selection())
    return [time.perf_counter() - wall, time.process_time() - cpu]


def write_pool(path: Path, member_count: int, sample_count: int, class_count: int) -> None:
    write_parquet(
        path, Population(member_count=member_count, class_count=class_count).draw_pool(sample_count)
    )


def time_command(shape: tuple[int, int, int], directory: Path) -> list[float]:
    """Return seconds, CPU seconds and peak gigabytes, from process start to ensemble.json."""
    # In another process, because the peak memory of this one would count towards that of its child.
    with ProcessPoolExecutor(1) as executor:
        executor.submit(write_pool, directory / "pool.parquet", *shape).result()
    command = [
        sys.executable,
        "-m",
        "ensemble.select",
        f"{directory}/pool.parquet",
        "--out",
        f"{directory}/e.json",
    ]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return [time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak_bytes / 1e9]


def print_row(
    shape: tuple[int, int, int], operation: str, timing: list[float], peer: float | None = None
) -> None:
    """Print a table row. timing: seconds, CPU seconds and optionally peak GB. peer: AutoGluon's seconds."""
    wall, cpu, *peak = timing
    size = " × ".join(f"{count:,}" for count in shape)
    speedup = f"{peer / wall:.1f}×" if peer else ""
    memory = f"{peak[0]:.2f}" if peak else ""
    result_logger.info(f"| {size} | {operation} | {wall:.3g} | {cpu:.3g} | {speedup} | {memory} |")


def main(
    peer_python: Annotated[
        Path | None, typer.Argument(description="A Python that has autogluon.core.")
    ] = None,
    largest: Annotated[bool, typer.Option(description="Include 1,000 members, which takes minutes.")] = True,
) -> None:
    """Print a Markdown table. The time of one selection is the median of five runs."""
    result_logger.info(
        "| members × samples × classes | what | seconds | CPU seconds | against AutoGluon | peak GB |"
    )
    result_logger.info("|---|---|---:|---:|---:|---:|")
    with TemporaryDirectory() as name:
        directory = Path(name)
        for shape in (PEER_SHAPE, (20, 1000, 70)):
            pool = Population(member_count=shape[0], class_count=shape[2]).draw_pool(shape[1])
            peer = None
            if peer_python and shape == PEER_SHAPE:
                timing = time_peer_selection(peer_python, pool, directory)
                print_row(shape, "AutoGluon, one selection", timing)
                peer = timing[0]
            print_row(shape, "one selection", sorted(time_selection(pool) for _ in range(5))[2], peer)
            print_row(shape, "whole command", time_command(shape, directory), peer)
        for shape in [(2, 30_000, 500), *([(1000, 30_000, 10)] if largest else [])]:
            print_row(shape, "whole command", time_command(shape, directory))


if __name__ == "__main__":
    run_cli(main)
