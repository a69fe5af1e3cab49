"""The loggers through which the library reports, and their output on the console."""

import logging
import sys
from collections.abc import Generator
from contextlib import contextmanager

logger = logging.getLogger("ensemble_search")  # Progress and notes.
result_logger = logger.getChild("results")


class _ConsoleHandler(logging.Handler):
    """Look the stream up for each record, because progress bars and notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stdout if record.name == result_logger.name else sys.stderr
        print(record.getMessage(), file=stream, flush=True)


@contextmanager
def log_to_console() -> Generator[None]:
    """Print results to standard output and all other messages to standard error, inside this block."""
    handler = _ConsoleHandler()
    level = logger.level
    propagate = logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
