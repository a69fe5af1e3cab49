"""The installed command, `ensemble-search`."""

from ensemble import compare, explain, export, predict, select
from search import fetch, run
from tasks import check, colorize
from tasks.runtime.cli import run_cli_and_exit


def main() -> None:
    run_cli_and_exit(
        *(module.main for module in (run, select, predict, explain, compare, export, check, colorize, fetch))
    )
