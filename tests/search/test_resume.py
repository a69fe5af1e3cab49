"""Resuming a run whose driver process was terminated by a signal."""

import ipaddress
import json
import signal
import subprocess
import sys
import time

import pandas as pd
import psutil
import pytest


def wait_until(condition, timeout_seconds=180):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def is_loopback(address):
    host = ipaddress.ip_address(address.ip)
    return (getattr(host, "ipv4_mapped", None) or host).is_loopback


def read_logits(run_directory):
    table = pd.read_parquet(run_directory / "logits").sort_values(["member", "sample"])
    return table["member"].tolist(), [row.tolist() for row in table["logits"]]


@pytest.mark.usefixtures("single_core")
def test_an_interrupted_run_keeps_its_trials_and_leaves_no_process(command, stripes, tiny, tmp_path):
    arguments = [stripes, "--config", tiny, "--seeds", 4, "--epochs", 8, "--gpus-per-trial", 0, "--out"]
    run_directory = tmp_path / "run"
    previous_mtimes = {}

    def read_trial_mtimes():
        return {file: file.stat().st_mtime_ns for file in run_directory.glob("logits/*.parquet")}

    for signal_number in signal.SIGKILL, signal.SIGINT, signal.SIGTERM:
        with subprocess.Popen(
            [sys.executable, "-m", "search.run", *map(str, arguments), run_directory],
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as driver:
            wait_until(
                lambda previous_mtimes=previous_mtimes: (
                    read_trial_mtimes() != previous_mtimes or driver.poll() is not None
                )
            )
            children = psutil.Process(driver.pid).children(recursive=True)
            sockets = [
                socket for child in children if not has_exited(child) for socket in child.net_connections()
            ]
            driver.send_signal(signal_number)
            assert b"Traceback" not in driver.communicate(timeout=60)[1]
        assert driver.returncode == (
            -signal_number if signal_number == signal.SIGKILL else 128 + signal_number
        )
        assert sockets
        assert all(
            is_loopback(endpoint)
            for socket in sockets
            for endpoint in (socket.laddr, socket.raddr)
            if endpoint
        )
        wait_until(lambda children=children: all(map(has_exited, children)), 60)
        assert previous_mtimes.items() < read_trial_mtimes().items()
        previous_mtimes = read_trial_mtimes()

    assert len(previous_mtimes) < 8
    # Ray has resumed the run twice. The remaining trials, and the reference run, need no worker process.
    for output_directory in run_directory, tmp_path / "uninterrupted":
        assert command("search.run", *arguments, output_directory).returncode == 0
    assert previous_mtimes.items() < read_trial_mtimes().items()
    assert read_logits(run_directory) == read_logits(tmp_path / "uninterrupted")
    resumed, uninterrupted = (
        json.loads((output_directory / "ensemble.json").read_text())
        for output_directory in (run_directory, tmp_path / "uninterrupted")
    )
    assert resumed == uninterrupted
