"""Advice on what would raise the score: more labels, or more budget."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from ensemble.arrays import Floats
from ensemble.artifacts.guidance import Guidance
from ensemble.artifacts.member_names import parse_member_name
from ensemble.artifacts.run_record import RunRecord
from ensemble.artifacts.schema import Ensemble
from ensemble.config import MetricName
from ensemble.pool.pool import Pool
from ensemble.pool.units import merge_units
from ensemble.report.canvas import ACCENT_COLOR, create_axes, render_as_svg
from ensemble.report.findings import Finding
from ensemble.report.run_metadata import read_completion_times
from ensemble.scoring.metrics import METRICS
from ensemble.selection.cross_validation import cross_validate_selection
from tasks.recipe import COVARIATE_HEADS

_NO_GAIN = "would probably add little"
_MIN_ERROR_REDUCTION = 0.04  # A gain matters if it removes this fraction of the distance to a perfect score.


def build_learning_curve_finding(guidance: Guidance | None, ensemble: Ensemble) -> Finding:
    if not (guidance and guidance.learning_curve and guidance.metric == ensemble.metric):
        return Finding()
    metric = METRICS[guidance.metric].title
    counts, scores = np.transpose(guidance.learning_curve)
    verdict = _describe_gain(ensemble, scores[-2], scores[-1]) or _NO_GAIN
    evidence = f"a linear probe scores {scores[-2]:.3f} with half of them, and {scores[-1]:.3f} with all"
    return Finding(
        advice=[
            f"More labels {verdict}: {'the estimate is perfect' if _is_perfect(ensemble) else evidence}."
        ],
        section="learning-curve",
        title="Learning curve",
        values={"chart": _plot_learning_curve(metric, counts, scores)},
    )


def build_budget_finding(directory: Path, pool: Pool, ensemble: Ensemble, record: RunRecord) -> Finding:
    """Return advice from the gain of a search's second half. A grid has no use for more budget."""
    seconds = np.array(read_completion_times(directory, pool.members))
    heads = [parse_member_name(name).head for name in pool.members]
    is_searched = ~np.isin(heads, COVARIATE_HEADS)
    is_grid = any(map(record.settings.get, ("colorizations", "backbones", "reproduce")))
    if is_grid or ensemble.max_ms or not seconds[is_searched].any():
        return Finding()
    is_early = (seconds <= seconds[is_searched].max() / 2) & ~np.isin(pool.members, record.steered)
    if not is_early.any():
        return Finding(advice=["More budget would probably help: the first member took over half of it."])
    early_pool = merge_units(pool.take_subset(np.flatnonzero(is_early | ~is_searched)), ensemble.unit)
    early_score = cross_validate_selection(early_pool, ensemble.selection).estimate.score
    score = ensemble.estimate.score
    evidence = f"the estimate was {early_score:.3f} halfway through the search, and is {score:.3f} now"
    fallback = _NO_GAIN if "linear" in heads else "may help only once it allows fine-tuning"
    return Finding(
        advice=[f"More budget {_describe_gain(ensemble, early_score, score) or fallback}: {evidence}."]
    )


def _describe_gain(ensemble: Ensemble, before: float, after: float) -> str | None:
    """Return a verb phrase if the gain is material. It is weaker for a gain within the noise."""
    if _is_perfect(ensemble) or not is_material_gain(ensemble.metric, before, after):
        return None
    standard_error = (ensemble.estimate.high - ensemble.estimate.low) / 4
    return "would probably help" if abs(after - before) > standard_error else "may help"


def _is_perfect(ensemble: Ensemble) -> bool:
    metric = METRICS[ensemble.metric]
    return metric.sign * ensemble.estimate.score >= metric.signed_optimum


def is_material_gain(name: MetricName, before: float, after: float) -> bool:
    metric = METRICS[name]
    error = metric.signed_optimum - metric.sign * before
    return metric.sign * (after - before) > _MIN_ERROR_REDUCTION * error and round(before, 3) != round(
        after, 3
    )


@render_as_svg
def _plot_learning_curve(metric: str, counts: Floats, scores: Floats) -> Axes:
    axes = create_axes("Training samples", metric)
    axes.plot(counts, scores, "o-", color=ACCENT_COLOR)
    axes.set(xlim=(0, None), ylim=(scores.min() - 0.01, scores.max() + 0.01))
    return axes
