import os
import signal
import subprocess
import sys

import pytest

# Runs a module as `python -m` does, with one function replaced by slow work that reports its start.
SCRIPT = """
import importlib, runpy, sys, time
from tasks.runtime.parallel import map_in_processes

def read_item(index):
    if index == 12:
        print("started", flush=True)
    time.sleep(0.05)

def block(*_, **__):
    list((map_in_processes if use_workers == "True" else map)(read_item, range(2000)))

target, use_workers, module = sys.argv[1:4]
target_module, _, name = target.rpartition(".")
setattr(importlib.import_module(target_module), name, block)
sys.argv = sys.argv[3:]
if module == "search.cli":
    importlib.import_module(module).main()
else:
    runpy.run_module(module, run_name="__main__")
"""


@pytest.mark.parametrize(
    ("arguments", "send_signal"),
    [
        ("tasks.diagnostics.summary.summarize_data True search.cli check data", os.kill),
        ("tasks.diagnostics.summary.summarize_data True search.cli check data", os.killpg),
        ("tasks.diagnostics.summary.summarize_data True tasks.check data", os.kill),
        ("ensemble.pool.readers.read_pool False ensemble.select pool.csv", os.kill),
    ],
)
def test_sigterm_exits_143_without_output(tmp_path, arguments, send_signal):
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT, *arguments.split()],
        cwd=tmp_path,
        env=os.environ | {"PYTHON_CPU_COUNT": "2"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as process:
        assert process.stdout.readline() == "started\n"
        send_signal(process.pid, signal.SIGTERM)
        # The pipes close only after every worker has exited.
        _, stderr = process.communicate(timeout=30)
    assert (process.returncode, stderr) == (143, "")
