"""The Windows branches of process and file handling, simulated on another system."""

import logging
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from search.execution.ray import session


@pytest.mark.parametrize(("platform", "is_link"), [("win32", False), ("linux", True)])
def test_a_long_temporary_path_is_linked_only_for_unix_sockets(tmp_path, monkeypatch, platform, is_link):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(session, "sys", Mock(platform=platform))
    with session._create_temp_directory() as temp_directory:
        assert Path(temp_directory).is_symlink() == is_link
        assert Path(temp_directory).resolve().parent == tmp_path


def test_the_cleanup_process_gets_the_agent_pids_and_a_new_process_group(monkeypatch):
    raylet = Mock(**{"name.return_value": "raylet.exe", "children.return_value": [Mock(pid=7)]})
    monkeypatch.setattr(session, "psutil", Mock(**{"Process.return_value.children.return_value": [raylet]}))
    popen = Mock()
    monkeypatch.setattr(subprocess, "Popen", popen)
    monkeypatch.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0x200, raising=False)
    session._start_cleanup_process("temp")
    assert popen.call_args.args[0][-2:] == ["temp", "7"]
    assert popen.call_args.kwargs["creationflags"] == 0x200


def test_the_log_is_utf8_in_any_locale(tmp_path):
    with session._open_log_handler(tmp_path / "ray.log") as handler:
        handler.emit(logging.makeLogRecord({"msg": "细胞 \udcff"}))
    assert handler.encoding == "utf-8"
    assert (tmp_path / "ray.log").read_text(encoding="utf-8") == "细胞 \\udcff\n"


ORPHANED_WORKER = """
import os, time
from tasks.runtime.parallel import _initialize_worker
os.getppid = lambda: 2**30  # No process has this id.
_initialize_worker(os.getppid())
time.sleep(20)
"""


def test_a_worker_exits_although_getppid_still_returns_its_dead_parent():
    result = subprocess.run([sys.executable, "-c", ORPHANED_WORKER], capture_output=True)
    assert (result.returncode, result.stderr) == (1, b"")
