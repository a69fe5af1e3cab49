"""`ensemble-search compare`: test whether one run is better than another."""

from pathlib import Path
from typing import Annotated

import typer

from tasks.runtime.cli import run_cli_and_exit
from tasks.runtime.messages import result_logger
from tasks.runtime.text import format_count


def main(
    run_a: Annotated[Path, typer.Argument(description="A run directory.")],
    run_b: Annotated[Path, typer.Argument(description="Another run, on the same or overlapping data.")],
) -> None:
    """Compare the cross-validated scores of two runs on the samples that they share."""
    # Imported here so that --help does not wait for NumPy and Arrow.
    from ensemble.report.console import format_estimate
    from ensemble.selection.comparison import compare_runs

    comparison = compare_runs(run_a, run_b)
    difference = comparison.difference
    noun = comparison.row_noun
    has_groups = comparison.unit_count < comparison.sample_count
    groups_text = f" in {format_count(comparison.unit_count, 'group')}" if has_groups else ""
    lines = [
        f"{comparison.metric.title}, cross-validated on {comparison.sample_count:,} shared {noun}s"
        f"{groups_text}:",
        f"  A  {comparison.scores[0]:.3f}  {run_a}",
        f"  B  {comparison.scores[1]:.3f}  {run_b}",
        f"B − A: {format_estimate(difference, '+.3f')}",
    ]
    if difference.low <= 0 <= difference.high:
        lines.append("The difference is within noise.")
    else:
        winner = "B" if comparison.metric.sign * difference.score > 0 else "A"
        lines.append(f"{winner} is better, beyond noise.")
    if comparison.relabelled_count:
        lines.append(f"Left out, since the labels differ: {format_count(comparison.relabelled_count, noun)}.")
    if not comparison.has_same_groups:
        lines.append("The runs have different groups. Smaller ones can leak, and so score higher.")
    if not comparison.has_same_threshold_target:
        lines.append("The runs differ in --sensitivity or --specificity, which alone changes the scores.")
    result_logger.info("\n".join(lines))


if __name__ == "__main__":
    run_cli_and_exit(main)
