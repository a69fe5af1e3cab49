"""The report's plots. Each function takes summary values and returns SVG."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ensemble.arrays import Floats, Ints
from ensemble.artifacts.schema import Estimate
from ensemble.report.canvas import (
    ACCENT_COLOR,
    GRID_COLOR,
    MUTED_COLOR,
    TEXT_COLOR,
    create_axes,
    render_as_svg,
)
from ensemble.scoring.roc import Curve
from ensemble.uncertainty.reliability import Deferral, Reliability

_MIN_SCORE_SPAN = 0.02  # On a narrower score axis, noise would look like a trend.
_CURVE_COLORS = ACCENT_COLOR, "#b4530a", "#2b8a5e", "#8a4fb0"


class FactorLevel(NamedTuple):
    """The members that share one colorization, or one backbone."""

    name: str
    scores: Floats  # (members,)
    weights: Floats  # (members,), zero for unselected members


@render_as_svg
def plot_estimates(metric: str, rows: Mapping[str, Estimate]) -> Axes:
    """Plot each estimate with its interval, and highlight the first row."""
    labels = [
        (name, f"{estimate.score:.3f} ({estimate.low:.3f} to {estimate.high:.3f})")
        for name, estimate in rows.items()
    ]
    axes = _create_row_axes(f"{metric}, cross-validated, with 95% interval", labels)
    for row, estimate in enumerate(rows.values()):
        color = MUTED_COLOR if row else ACCENT_COLOR
        axes.plot(
            [estimate.low, estimate.high], [row, row], color=color, linewidth=2.5, solid_capstyle="butt"
        )
        axes.plot(estimate.score, row, "o", color=color, markersize=8)
    for text in axes.texts[:2]:
        text.set(color=ACCENT_COLOR, fontweight="bold")
    return axes


@render_as_svg
def plot_factor_levels(metric: str, rows: list[FactorLevel]) -> Axes:
    labels = [(level.name, f"{level.weights.sum():.0%} of the weight") for level in rows]
    axes = _create_row_axes(f"{metric} of each member alone", labels)
    scores = np.concatenate([level.scores for level in rows])
    row_indices = np.repeat(np.arange(len(rows)), [len(level.scores) for level in rows])
    is_selected = np.concatenate([level.weights > 0 for level in rows])
    axes.plot(
        scores[~is_selected], row_indices[~is_selected], "o", color=MUTED_COLOR, alpha=0.45, markersize=5
    )
    axes.plot(
        scores[is_selected], row_indices[is_selected], "o", color=ACCENT_COLOR, alpha=0.85, markersize=8
    )
    axes.set_xlim(_widen_limits(*axes.get_xlim()))
    return axes


@render_as_svg
def plot_size_curve(metric: str, counts: Ints, scores: Floats) -> Axes:
    axes = create_axes("Members, by descending weight", metric)
    axes.plot(counts, scores, "o-", color=ACCENT_COLOR)
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]))
    axes.set_ylim(_widen_limits(*axes.get_ylim()))
    return axes


@render_as_svg
def plot_time_curve(metric: str, seconds: Floats, ensemble_scores: Floats, single_scores: Floats) -> Axes:
    total_seconds = seconds[-1]
    unit, unit_seconds = (
        ("hours", 3600)
        if total_seconds > 10_800
        else ("minutes", 60)
        if total_seconds > 600
        else ("seconds", 1)
    )
    axes = create_axes(f"Search time in {unit}", metric, top=0.3)
    axes.step(
        seconds / unit_seconds,
        ensemble_scores,
        "o-",
        where="post",
        color=ACCENT_COLOR,
        label="Ensemble",
        zorder=3,
    )
    axes.step(
        seconds / unit_seconds,
        single_scores,
        "o--",
        where="post",
        color=MUTED_COLOR,
        label="Best single member",
    )
    axes.set(xlim=(0, None), ylim=_widen_limits(*axes.get_ylim()))
    axes.legend(loc=(0, 1.01), ncols=2)
    return axes


@render_as_svg
def plot_calibration(bins: Reliability) -> Axes:
    axes = create_axes("Confidence", "Accuracy")
    axes.plot([0, 1], [0, 1], "--", color=MUTED_COLOR, linewidth=0.8)
    axes.plot(bins.confidence, bins.accuracy, color=ACCENT_COLOR, linewidth=1)
    areas = 10 + 190 * bins.samples / bins.samples.max()
    axes.scatter(bins.confidence, bins.accuracy, areas, color=ACCENT_COLOR, clip_on=False, zorder=3)
    start = np.floor(10 * bins.confidence.min()) / 10
    axes.set(xlim=(min(start, 0.5), 1), ylim=(min(start, bins.accuracy.min(), 0.5), 1.02))
    return _format_as_percent(axes)


@render_as_svg
def plot_deferral(curve: Deferral) -> Axes:
    axes = create_axes("Samples deferred to review, least confident first", "Accuracy on the rest")
    axes.plot(curve.deferred_fraction, curve.accuracy, color=ACCENT_COLOR, clip_on=False, zorder=3)
    axes.set(xlim=(0, 1), ylim=(max(min(curve.accuracy.min() - 0.005, 0.95), 0), 1))
    return _format_as_percent(axes)


@render_as_svg
def plot_class_curves(curves: list[tuple[str, Curve]], point: Curve | None, *, is_roc: bool) -> Axes:
    """Plot ROC or precision-recall curves, of which the first are named, and mark the operating `point`."""
    labels = ("1 − specificity", "Sensitivity") if is_roc else ("Sensitivity (recall)", "Precision")
    axes = create_axes(*labels, height=3.8, top=0.5 if curves[2:] else 0.3)
    for index, (_, curve) in enumerate(curves):
        # The rates change only at the bins of positive samples, which are the odd ones.
        x, y = (
            (np.r_[0, curve.false_positive_rate], np.r_[0, curve.recall])
            if is_roc
            else (np.r_[0, curve.recall[1::2]], np.r_[curve.precision[1], curve.precision[1::2]])
        )
        is_named = index < len(_CURVE_COLORS)
        axes.plot(
            x,
            y,
            color=_CURVE_COLORS[index] if is_named else "#b9c0ca",
            linewidth=1.5 if is_named else 0.6,
            drawstyle="default" if is_roc else "steps-pre",
            zorder=3 if is_named else 2,
        )
    names = [name for name, _ in curves[: len(_CURVE_COLORS)]]
    axes.legend(
        axes.lines[: len(names)],
        names,
        loc=(0, 1.01),
        ncols=2,
        handlelength=1,
        labelspacing=0.2,
        columnspacing=1,
    )
    if is_roc:
        axes.plot([0, 1], [0, 1], "--", color=MUTED_COLOR, linewidth=0.8)
    if point:
        position = (point.false_positive_rate, point.recall) if is_roc else (point.recall, point.precision)
        axes.plot(*position, "o", color=TEXT_COLOR, markersize=8, zorder=4, clip_on=False)
    axes.set(xlim=(-0.01, 1.01), ylim=(-0.01, 1.01), xticks=np.linspace(0, 1, 6), yticks=np.linspace(0, 1, 6))
    return _format_as_percent(axes)


def _create_row_axes(x_label: str, labels: list[tuple[str, str]]) -> Axes:
    """Return axes with row n at y = n, below its two labels.

    A long label beside the row would leave no width for the plot on a phone.
    """
    axes = create_axes(x_label, height=0.65 + 0.47 * len(labels))
    axes.set_ylim(len(labels) - 0.6, -0.65)
    transform = axes.get_yaxis_transform()
    for row, (name, value_text) in enumerate(labels):
        axes.axhline(row, color=GRID_COLOR, linewidth=0.8)
        axes.text(0, row - 0.24, name, transform=transform, color=TEXT_COLOR)
        axes.text(1, row - 0.24, value_text, transform=transform, color=MUTED_COLOR, ha="right")
    return axes


def _widen_limits(low: float, high: float) -> tuple[float, float]:
    margin = max(_MIN_SCORE_SPAN - (high - low), 0) / 2
    return low - margin, high + margin


def _format_as_percent(axes: Axes) -> Axes:
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    return axes
