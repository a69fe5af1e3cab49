"""The Python interface of a search. `python -m search.run` calls the same function."""

import time
from collections.abc import Collection
from contextlib import ExitStack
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
    preset: str | None = None,
    config: str | PathLike[str] | None = None,
    **settings: Any,
) -> None:
    """Run or resume a search in the run directory `out`. `ensemble.load(out)` loads the result.

    `data` and `test` are paths or addresses, or else one array or path for each sample, with their labels.
    `settings` are those of docs/settings.md, such as `budget="10m"` or `backbones=["resnet18"]`.
    Raises `InputError` for bad input, and `UnfinishedError` where the command would exit 1.
    """
    start_time = time.monotonic()
    has_group_values = not isinstance(groups, str | None)
    if groups is not None and has_group_values == isinstance(data, str | PathLike):
        raise InputError(
            "groups does not match the type of data. Expected a pattern or a column name with a path, "
            "and one value per sample with arrays."
        )
    flags = settings | {"groups": "group" if has_group_values else groups, "labels": "label"}
    if isinstance(data, str | PathLike):
        flags["labels"] = labels if isinstance(labels, str) else None
        labels = None if isinstance(labels, str) else labels
    run_settings = read_settings(preset, Path(config) if config else None, flags)

    # Imported here so that --help, and a mistyped flag, do not wait for PyTorch.
    from search.pipeline import run_pipeline
    from tasks.discovery.arrays import stage_arrays

    with ExitStack() as stack:
        if not logger.hasHandlers():  # A caller that has configured logging receives the messages there.
            stack.enter_context(log_to_console())

        def resolve_location(
            source: Data, sample_labels: Collection[object] | None, sample_groups: Collection[object] | None
        ) -> str:
            if isinstance(source, str | PathLike) != (sample_labels is None):
                raise InputError(
                    "labels or test_labels does not match the type of data. Give labels with arrays, "
                    "one per sample, and none with a path."
                )
            if isinstance(source, str | PathLike):
                return fspath(source)
            return fspath(stack.enter_context(stage_arrays(source, label=sample_labels, group=sample_groups)))

        train_location = resolve_location(data, labels, groups if has_group_values else None)
        test_location = None if test is None else resolve_location(test, test_labels, None)
        if incomplete_work := run_pipeline(
            train_location, fspath(out), run_settings, test_location, start_time
        ):
            raise UnfinishedError("\n".join(incomplete_work))
