"""Measuring a command's wall time, including startup, and its peak memory."""

import sys
import tempfile
import time
from contextlib import suppress
from typing import NamedTuple

import psutil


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
