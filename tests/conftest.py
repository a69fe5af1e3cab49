import importlib
import io
import os
import subprocess
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import settings
from PIL import Image

from tasks.runtime.cli import raise_gc_threshold, run_cli

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")
raise_gc_threshold()

SLOWEST_PATHS = "test_docs.py", "search", "gpu", "ensemble", "tasks/training"


def pytest_collection_modifyitems(items):
    """Run the slow files first, so that parallel workers finish at the same time."""
    paths = [Path(__file__).parent / name for name in SLOWEST_PATHS]
    items.sort(key=lambda item: [not item.path.is_relative_to(path) for path in paths])


@pytest.fixture
def single_core(monkeypatch):
    """Limit this process and its children to one core: one job at a time, and one Ray worker to start."""
    monkeypatch.setenv("PYTHON_CPU_COUNT", "1")
    monkeypatch.setattr("os.process_cpu_count", lambda: 1)


@pytest.fixture(scope="session")
def real_data():
    if "REAL_DATA" not in os.environ:
        pytest.skip("set REAL_DATA to the folder of public data sets")
    return Path(os.environ["REAL_DATA"])


@pytest.fixture(scope="session")
def write_stripes():
    """Writes class folders of noisy 16 px pictures, whose classes differ in the colour of a stripe."""

    def write(folder, each=24, classes=("blue", "red"), seed=0):
        rng = np.random.default_rng(seed)
        for index, name in enumerate(classes):
            (folder / name).mkdir(parents=True)
            for number in range(each):
                pixels = rng.integers(0, 150, (16, 16, 3), np.uint8)
                pixels[6:10, :, index] += np.uint8(rng.integers(10, 100))
                Image.fromarray(pixels).save(folder / name / f"p{number % 6}_{number}.png")
        return folder

    return write


@contextmanager
def run_jobs_in_driver(executor=None):
    """Inject an executor into every search, so that none waits for Ray."""
    from search import pipeline
    from search.execution.local import LocalExecutor

    injected = partial(pipeline.run_pipeline, executor=executor or LocalExecutor())
    with patch.object(pipeline, "run_pipeline", injected):
        yield


@pytest.fixture
def without_ray():
    with run_jobs_in_driver():
        yield


@pytest.fixture(scope="session")
def command():
    """Runs a module as the user does, but in this process. Only with `ray` may a search start Ray."""

    def run(module, *arguments, ray=False, executor=None):
        out, err = io.StringIO(), io.StringIO()
        with (
            run_jobs_in_driver(executor) if module == "search.run" and not ray else nullcontext(),
            patch("sys.argv", [module, *map(str, arguments)]),
            redirect_stdout(out),
            redirect_stderr(err),
            pytest.raises(SystemExit) as ended,
        ):
            run_cli(importlib.import_module(module).main)
        return subprocess.CompletedProcess(arguments, ended.value.code, out.getvalue(), err.getvalue())

    return run


@pytest.fixture
def restore_plugin_tables():
    from tasks import plugins

    copies = {name: dict(table) for name, table in plugins._TABLES.items()}
    yield
    for name, table in plugins._TABLES.items():
        table.clear()
        table.update(copies[name])
