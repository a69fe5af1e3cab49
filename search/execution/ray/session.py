"""The Ray session: the caller's, a cluster's, or a private instance bound to loopback."""

import logging
import os
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Generator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from search.execution.ray.overrides import override_environment, replace_attributes
from tasks.runtime.errors import InputError
from tasks.runtime.resources import get_core_count, get_memory_limit

_MAX_TEMP_PATH_LENGTH = 32  # Ray appends about 70 characters, and a socket path is limited to 103.

RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Otherwise Tune returns normally after Ctrl-C.
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # The run directory is the only record.
    "TUNE_MAX_PENDING_TRIALS_PG": "100000",  # The scheduler sets the limit from the cluster size.
}
PRIVATE_RAY_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this keeps Ray on loopback.
    "RAY_worker_niceness": "0",  # At Ray's default, any other busy program starves the trials.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}

_CLEANUP_SCRIPT = """
import contextlib, os, psutil, shutil, sys
agents = [psutil.Process(int(pid)) for pid in sys.argv[2:]]
sys.stdin.read()
for agent in agents:
    with contextlib.suppress(psutil.Error):
        agent.kill()
shutil.rmtree(os.path.realpath(sys.argv[1]), ignore_errors=True)
if os.path.islink(sys.argv[1]):
    os.unlink(sys.argv[1])
"""


@contextmanager
def connect_ray(
    address: str | None, log_path: Path, *, use_gpu: bool = False, **resource_overrides: int
) -> Generator[None]:
    """Connect to Ray for the duration of the block.

    Ray reads its settings on import, so import it only inside this block. `resource_overrides` such as
    `num_gpus=1` replace the resources that a private instance detects, which suffices to test scheduling.
    """
    is_running = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    with ExitStack() as stack:
        stack.enter_context(
            override_environment(RAY_ENVIRONMENT | ({} if is_running or address else PRIVATE_RAY_ENVIRONMENT))
        )
        os.environ.pop("RAY_ADDRESS", None)  # Otherwise it overrides `address="auto"`.
        import ray.tune

        # The log may be on the disk that is full.
        stack.enter_context(replace_attributes(logging, raiseExceptions=False))
        handler = stack.enter_context(_open_log_handler(log_path))
        for name in "ray", "ray.tune":
            stack.enter_context(
                replace_attributes(logging.getLogger(name), handlers=[handler], propagate=False)
            )
        if not is_running:
            after_shutdown = stack.enter_context(ExitStack())
            stack.callback(ray.shutdown)
            if is_main_thread := threading.current_thread() is threading.main_thread():
                sigterm_handler = signal.getsignal(signal.SIGTERM)
            if address:
                _join_cluster(address)
            else:
                temp_directory = after_shutdown.enter_context(_create_temp_directory())
                # Ray does not detect Apple GPUs.
                _start_private_instance(
                    temp_directory,
                    ({"num_gpus": 1} if use_gpu and sys.platform == "darwin" else {}) | resource_overrides,
                )
                after_shutdown.enter_context(_start_cleanup_process(temp_directory))
            # `ray.init` has replaced both the log handlers and the SIGTERM handler.
            logging.getLogger("ray").addHandler(handler)
            if is_main_thread:
                signal.signal(signal.SIGTERM, sigterm_handler)
        yield


@contextmanager
def _open_log_handler(log_path: Path) -> Generator[logging.Handler]:
    handler = logging.FileHandler(log_path, encoding="utf-8", errors="backslashreplace")
    try:
        yield handler
    finally:
        with suppress(OSError):
            handler.close()


@contextmanager
def _create_temp_directory() -> Generator[str]:
    """Yield a new directory under $TMPDIR, by a path short enough for Ray's Unix sockets."""
    with ExitStack() as stack:
        directory = stack.enter_context(TemporaryDirectory(prefix="", ignore_cleanup_errors=True))
        # On Windows, Ray uses TCP instead of Unix sockets.
        if sys.platform != "win32" and len(directory) > _MAX_TEMP_PATH_LENGTH:
            link = Path("/tmp", f"ray-{secrets.token_hex(8)}")
            link.symlink_to(directory)
            stack.callback(link.unlink, missing_ok=True)
            directory = str(link)
        yield directory


def _join_cluster(address: str) -> None:
    import ray

    try:
        ray.init(address, log_to_driver=False, configure_logging=False)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"Cannot join the Ray cluster at {address}: {error}. Check --address.") from error


def _skip_call(*_arguments: object, **_keywords: object) -> None:
    """Do nothing, instead of a method that starts an unneeded Ray process."""


def _start_private_instance(temp_directory: str, resource_overrides: dict[str, int]) -> None:
    import ray
    from ray._private import ray_constants
    from ray._private.node import Node

    limits: dict[str, Any] = {"num_cpus": get_core_count()}
    if memory_limit := get_memory_limit():
        limits |= {"object_store_memory": int(0.3 * memory_limit), "_memory": int(0.7 * memory_limit)}
    limits |= resource_overrides

    # Even with the dashboard off, its server queries cloud metadata addresses, and so does TPU
    # detection. The constant is replaced because the caller may have imported Ray already.
    with (
        replace_attributes(Node, start_api_server=_skip_call),
        # One machine needs no autoscaler, and no logs are forwarded. Each takes most of a second to start.
        replace_attributes(Node, start_monitor=_skip_call, start_log_monitor=_skip_call),
        replace_attributes(ray_constants, ENABLE_RAY_CLUSTER=False),
    ):
        ray.init(
            "local",
            **limits,
            _temp_dir=temp_directory,
            resources={"TPU": 0},
            include_dashboard=False,
            log_to_driver=False,
            configure_logging=False,
        )


def _start_cleanup_process(temp_directory: str) -> subprocess.Popen[bytes]:
    """Start a process that removes Ray's agents and files when its stdin closes.

    They would otherwise remain after `kill -9` of the driver.
    """
    raylets = [child for child in psutil.Process().children() if child.name() in ("raylet", "raylet.exe")]
    agents = [str(agent.pid) for raylet in raylets for agent in raylet.children()]
    command = [sys.executable, "-c", _CLEANUP_SCRIPT, temp_directory, *agents]
    # Ctrl-C must not reach this process. POSIX needs a new session for that, and Windows a process group.
    creation_flags = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        creationflags=creation_flags,
    )
