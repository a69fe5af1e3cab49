import os
import subprocess
import sys

import psutil
import pytest

pytestmark = pytest.mark.skipif(os.process_cpu_count() < 2, reason="needs two cores")

SCRIPT = """
import os, sys, time
from tasks.runtime.parallel import map_in_processes

def process_slowly(item):
    if item == int(sys.argv[1]):
        print("halfway", flush=True)
        time.sleep(60)
    time.sleep(0.05)
    return item, os.getpid()

items, worker_pids = zip(*map_in_processes(process_slowly, range(40)))
print(items == tuple(range(40)), len(set(worker_pids)) > 1)
"""


def start_script(tmp_path, blocking_item):
    (tmp_path / "script.py").write_text(SCRIPT)
    return subprocess.Popen(
        [sys.executable, tmp_path / "script.py", str(blocking_item)], stdout=subprocess.PIPE, text=True
    )


def test_slow_items_run_in_several_processes_and_keep_their_order(tmp_path):
    assert start_script(tmp_path, blocking_item=-1).communicate()[0] == "True True\n"


def test_workers_exit_when_their_parent_is_killed(tmp_path):
    with start_script(tmp_path, blocking_item=10) as parent:
        assert parent.stdout.readline() == "halfway\n"
        assert psutil.Process(parent.pid).children()
        parent.kill()
        # The pipe closes only when the last process that inherited it has exited.
        parent.communicate(timeout=20)
