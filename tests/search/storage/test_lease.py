"""The lock of a local run directory on a file system without `flock`."""

import errno
import os
from unittest.mock import Mock

import pytest

from ensemble.artifacts.paths import LOCK_FILE
from search.storage.backend import LOCAL_LEASE_FILE, lock_run_directory
from search.storage.lease import Lease
from tasks.runtime.errors import InputError


@pytest.fixture(autouse=True, params=["ENOSYS", "ENOLCK", "EOPNOTSUPP"])
def disable_flock(request, monkeypatch):
    code = getattr(errno, request.param)
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(code, os.strerror(code))))
    monkeypatch.setattr("search.storage.lease.RENEWAL_SECONDS", 0.1)


@pytest.mark.parametrize("is_truncated", [False, True])
def test_the_lock_of_a_killed_driver_expires(tmp_path, is_truncated):
    with lock_run_directory(tmp_path):
        stale_content = (tmp_path / LOCAL_LEASE_FILE).read_text()
    (tmp_path / LOCAL_LEASE_FILE).write_text("" if is_truncated else stale_content)
    (tmp_path / LOCK_FILE).write_text("1234\nanother-node\n")  # The marker of filelock's fallback.
    with lock_run_directory(tmp_path) as store:
        assert store.path == tmp_path
    assert not (tmp_path / LOCAL_LEASE_FILE).exists()


def test_a_live_driver_excludes_a_second_one(tmp_path):
    with lock_run_directory(tmp_path / "run") as store:
        with pytest.raises(InputError, match="Another search is using"):
            lock_run_directory(tmp_path / "run").__enter__()
        store.sync_changes()
    assert not (tmp_path / "run").exists()


def test_only_the_last_of_two_simultaneous_writers_gets_the_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(
        Lease, "_write_content", lambda *_: (tmp_path / LOCAL_LEASE_FILE).write_text("another 0")
    )
    with pytest.raises(InputError, match="Another search is using"):
        lock_run_directory(tmp_path).__enter__()


def test_a_driver_stops_after_losing_its_lease(tmp_path):
    with lock_run_directory(tmp_path) as store:
        while not store.lease.lost.wait(0.03):
            (tmp_path / LOCAL_LEASE_FILE).write_text("another 0")
        with pytest.raises(InputError, match="Another search is using"):
            store.upload_files(tmp_path / "run.json")
