"""The Python interface of a search. `python -m search.run` calls the same function."""

import time
from collections.abc import Collection
from contextlib import nullcontext
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from search.config.settings import read_settings
from tasks.runtime.errors import InputError
from tasks.runtime.messages import log_to_console, logger

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

type Data = str | PathLike[str] | Collection[ArrayLike | PathLike[str]]


class UnfinishedError(Exception):
    """Some requested work is incomplete. The completed work is in the run directory."""


def run_search(
    data: Data,
    out: str | PathLike[str],
    *,
    labels: str | Collection[object] | None = None,
    groups: str | Collection[object] | None = None,
    test: Data | None = None,
    test_labels: Collection[object] | None = None,
    test_groups: Collection[object] | None = None,
    preset: str | None = None,
    config: str | PathLike[str] | None = None,
    **settings: Any,
) -> None:
    """Run or resume a search in the run directory `out`. `ensemble.load(out)` loads the result.

    `data` and `test` are paths or addresses, or else one array or path for each sample, with their labels.
    Test samples whose `test_groups` value is among `groups` are left out of the test score.
    With a path, `labels` and `groups` are the options --labels and --groups.
    `settings` are those of docs/settings.md, such as `budget="10m"` or `backbones=["resnet18"]`.
    Raises `InputError` for bad input, and `UnfinishedError` where the command would exit 1.
    """
    start_time = time.monotonic()
    is_path = isinstance(data, str | PathLike)
    for name, value in ("labels", labels), ("groups", groups):
        if value is not None and isinstance(value, str) != is_path:
            raise InputError(
                f"{name} does not match the type of data. Expected a pattern or a column name with a path, "
                "and one value per sample with arrays."
            )
    if labels is None and not is_path:
        raise InputError("labels is missing. Give labels with arrays, one per sample.")
    if test is not None and isinstance(test, str | PathLike) != (test_labels is None):
        raise InputError("Give test_labels with test arrays, one per sample, and none with a path.")
    if test_groups is not None and test_labels is None:
        raise InputError("test_groups needs test arrays. With a path, the option `groups` applies to it.")
    # With arrays, any text in the setting `groups` marks the groups as declared.
    options = (
        {"labels": labels, "groups": groups} if is_path else {"groups": None if groups is None else "group"}
    )
    flags = settings | options
    run_settings = read_settings(preset, Path(config) if config else None, flags)

    # Imported here so that --help, and a mistyped flag, do not wait for PyTorch.
    from search.pipeline import run_pipeline
    from tasks.discovery.arrays import list_given_samples
    from tasks.discovery.scan import Manifest

    def open_source(
        source: Data, values: Collection[object] | None, sample_groups: Collection[object] | None = None
    ) -> str | Manifest:
        if isinstance(source, str | PathLike):
            return fspath(source)
        return list_given_samples(source, values, sample_groups, run_settings.layout)

    train_source = open_source(data, labels, groups)
    test_source = None if test is None else open_source(test, test_labels, test_groups)
    # A caller that has configured logging receives the messages there.
    with nullcontext() if logger.hasHandlers() else log_to_console():
        if incomplete_work := run_pipeline(train_source, fspath(out), run_settings, test_source, start_time):
            raise UnfinishedError("\n".join(incomplete_work))
