"""Argument parsing, console output and exit codes for all commands."""

import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import Annotated

import typer

from tasks.runtime.errors import InputError
from tasks.runtime.messages import log_to_console, logger, result_logger
from tasks.runtime.progress import ProgressCallback, progress_display
from tasks.runtime.resources import get_core_count


def raise_gc_threshold() -> None:
    """Run the garbage collector less often. By default it takes a third of PyTorch's import time."""
    gc.set_threshold(500_000)


@contextmanager
def _show_progress_bar() -> Generator[ProgressCallback]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

    # Markup is off because class and file names are user input: "[bold]" is a possible label.
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    remaining_columns = TimeRemainingColumn(), TextColumn("left")
    with Progress(
        *columns,
        *remaining_columns,
        console=console,
        transient=True,
        speed_estimate_period=3600,
        refresh_per_second=4,
    ) as progress:
        task = progress.add_task("Starting")
        yield lambda text, completed, total: progress.update(
            task, description=text, completed=completed, total=total
        )


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        result_logger.info(version("ensemble-search"))
        raise typer.Exit


def _handle_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True)] = False,
) -> None:
    """Find the best ensemble of image classifiers, with a score you can trust."""


def run_cli(*commands: Callable[..., None]) -> None:
    """Parse the command line and run a command. Several `commands` become subcommands named by module.

    An `InputError` or `OSError` exits with code 2.
    """
    raise_gc_threshold()
    # BLAS and OpenMP size their thread pools by the machine's core count, and ignore a CPU quota.
    if get_core_count() < (os.process_cpu_count() or 1):
        os.environ.setdefault("OMP_NUM_THREADS", str(get_core_count()))
    app = typer.Typer(
        add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, no_args_is_help=True
    )
    if len(commands) > 1:
        app.callback()(_handle_global_options)
    for command in commands:
        app.command(command.__module__.rpartition(".")[2] if len(commands) > 1 else None)(command)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A label may contain characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    with log_to_console(), progress_display.set(_show_progress_bar if sys.stderr.isatty() else None):
        try:
            app()
        except (InputError, OSError) as error:
            logger.error(f"Error: {error}")
            sys.exit(2)


def run_cli_and_exit(*commands: Callable[..., None]) -> None:
    """Call `run_cli`, then exit without the interpreter's teardown, which takes 2 s with PyTorch loaded."""
    exit_codes: list[int] = []  # The first is used, because Ray turns any exit inside its calls into 1.

    def exit_immediately() -> None:
        sys.stdout.flush()
        os._exit(exit_codes[0] if exit_codes else 1)

    def handle_sigterm(signal_number: int, _: object) -> None:
        exit_codes.append(128 + signal_number)
        sys.exit(128 + signal_number)

    # Registered before the handlers of any library, so it runs after them.
    atexit.register(exit_immediately)
    signal.signal(signal.SIGTERM, handle_sigterm)
    try:
        run_cli(*commands)
    except SystemExit as system_exit:
        exit_codes.append(int(system_exit.code or 0))
        raise
