"""The template context of each section of the report."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ensemble.arrays import Floats, Ints
from ensemble.artifacts.member_names import parse_member_name
from ensemble.artifacts.run_record import RunRecord
from ensemble.artifacts.schema import Ensemble
from ensemble.config import Baseline
from ensemble.pool.pool import Pool
from ensemble.report import charts
from ensemble.report.console import (
    compute_chance_score,
    format_significance,
    format_threshold,
    iter_notes,
    list_warnings,
)
from ensemble.report.curves import (
    compute_best_score_curve,
    compute_size_curve,
    compute_time_curve,
    score_members,
    subsample_pool,
)
from ensemble.report.findings import Finding
from ensemble.report.label_errors import GALLERY_SIZE, MIN_CONFIDENCE, LabelError
from ensemble.report.matrices import (
    MAX_CLASSES,
    build_confusion_matrix,
    build_diversity_matrix,
    truncate_label,
)
from ensemble.report.results import Results
from ensemble.report.thumbnails import Thumbnail
from ensemble.scoring.class_scores import score_class
from ensemble.scoring.confusion import compute_class_rates, compute_confusion_matrix
from ensemble.scoring.diversity import compute_q_matrix
from ensemble.scoring.metrics import METRICS
from ensemble.scoring.roc import Curve
from ensemble.uncertainty.reliability import compute_deferral, compute_reliability

type Section = dict[str, Any]

_BASELINE_NAMES: dict[Baseline, str] = {
    "best_single": "Best single member",
    "average_all": "Average of all",
    "top_5": "Average of the best five",
    "greedy": "Greedy selection",
}
_MAX_Q_MEMBERS = 16
_MAX_LEVELS = 12
_THRESHOLDS = np.array([0, 0.6, 0.8, 0.9, 0.95, 0.99])


def build_summary_section(
    pool: Pool, ensemble: Ensemble, record: RunRecord, findings: Sequence[Finding]
) -> Section:
    rows = {_BASELINE_NAMES[name]: estimate for name, estimate in ensemble.baselines.items()}
    if ensemble.probe:
        rows["Linear probe"] = ensemble.probe
    has_comparison = ensemble.method != "best_single" and len(pool.members) > 1
    return {
        "chart": charts.plot_estimates(
            METRICS[ensemble.metric].title, {"This ensemble": ensemble.estimate} | rows
        ),
        "significance": format_significance(ensemble.lead) if ensemble.lead and has_comparison else None,
        "threshold": None if ensemble.threshold is None else format_threshold(ensemble),
        "warnings": list_warnings(ensemble, pool, record, findings),
        "chance": compute_chance_score(ensemble, pool),
        "notes": list(iter_notes(ensemble, pool, record)),
    }


def build_members_section(pool: Pool, ensemble: Ensemble, seconds: list[float]) -> Section:
    metric = METRICS[ensemble.metric].title
    subsample = subsample_pool(pool)
    scores = score_members(subsample, ensemble)
    section: Section = {
        "samples": len(subsample.samples),
        "rows": [
            (member, parse_member_name(member.name), scores[pool.members.index(member.name)])
            for member in ensemble.members
        ],
        "factors": {
            name: _build_factor_section(name, pool, ensemble, scores) for name in ("colorization", "backbone")
        },
        "q": None,
        "by_size": None,
        "by_time": None,
    }
    if len(ensemble.members) > 1:
        names = [member.name for member in ensemble.members[:_MAX_Q_MEMBERS]]
        q = compute_q_matrix(pool.predict_classes(names) == pool.labels)
        section["q"] = build_diversity_matrix(q, [parse_member_name(name).backbone or name for name in names])
        section["by_size"] = charts.plot_size_curve(metric, *compute_size_curve(subsample, ensemble))
    if len(set(seconds)) > 1:
        completion_times = np.array(seconds)
        times, ensemble_scores = compute_time_curve(subsample, ensemble, completion_times)
        section["by_time"] = charts.plot_time_curve(
            metric,
            times,
            ensemble_scores,
            compute_best_score_curve(ensemble, scores, completion_times, times),
        )
    return section


def _build_factor_section(factor: str, pool: Pool, ensemble: Ensemble, scores: Floats) -> Section:
    """Return the levels of `factor`, sorted by their ensemble weight and then by their best score."""
    values = np.array([getattr(parse_member_name(name), factor) for name in pool.members])
    weights_by_name = {member.name: member.weight for member in ensemble.members}
    weights = np.array([weights_by_name.get(name, 0.0) for name in pool.members])
    names = sorted(set(values.tolist()) - {""})
    sign = METRICS[ensemble.metric].sign
    levels = [
        charts.FactorLevel(truncate_label(name, 36), scores[values == name], weights[values == name])
        for name in names
    ]
    levels.sort(key=lambda level: (level.weights.sum(), (sign * level.scores).max()), reverse=True)
    plotted = levels[:_MAX_LEVELS]
    chart = charts.plot_factor_levels(METRICS[ensemble.metric].title, plotted) if len(levels) > 1 else None
    return {"names": names, "plotted_count": len(plotted), "chart": chart}


def build_classes_section(counts: Ints, classes: tuple[str, ...]) -> Section:
    rates = compute_class_rates(counts)
    rows = list(zip(classes, counts.sum(axis=1), rates.precision, rates.recall, rates.f1, strict=True))
    if len(rows) > MAX_CLASSES:
        rows = [rows[index] for index in rates.f1.argsort(kind="stable")]
    return {"matrix": build_confusion_matrix(counts, classes), "rows": rows}


def build_curves_section(results: Results, positive: str | None) -> Section:
    """Return each class's areas, and the curves of `positive` or else of the classes, lowest AUC first."""
    rows = [
        (name, scores)
        for index, name in enumerate(results.classes)
        if (scores := score_class(results.probabilities[:, index], results.labels == index, results.groups))
    ]
    rows.sort(key=lambda row: (row[0] != positive, round(row[1].auc.score, 9)))
    point = None
    plotted = rows[:MAX_CLASSES]
    if rows and rows[0][0] == positive:
        plotted = rows[:1]
        index = results.classes.index(positive)
        rates = compute_class_rates(
            compute_confusion_matrix(results.predicted, results.labels, len(results.classes))
        )
        point = Curve(1 - rates.specificity[index], rates.recall[index], rates.precision[index])
    curves = [(truncate_label(name, 16), scores.curve) for name, scores in plotted]
    return {
        "rows": rows,
        "plotted_count": len(plotted),
        "has_point": bool(point),
        "roc": curves and charts.plot_class_curves(curves, point, is_roc=True),
        "precision_recall": curves and charts.plot_class_curves(curves, point, is_roc=False),
    }


def build_confidence_section(results: Results) -> Section:
    confidence = results.probabilities[np.arange(len(results.labels)), results.predicted]
    is_correct = results.predicted == results.labels
    bins = compute_reliability(confidence, is_correct)
    return {
        "calibration": charts.plot_calibration(bins),
        "error": bins.error,
        "deferral": charts.plot_deferral(
            compute_deferral(confidence, is_correct, np.quantile(confidence, np.linspace(0, 0.95, 96)))
        ),
        "rows": list(zip(*compute_deferral(confidence, is_correct, _THRESHOLDS), strict=True)),
    }


def build_gallery_section(label_errors: list[LabelError], thumbnails: list[Thumbnail]) -> Section:
    by_role: dict[str, dict[str, Thumbnail]] = defaultdict(dict)
    for thumbnail in thumbnails:
        by_role[thumbnail.role][thumbnail.sample] = thumbnail
    evidence = {
        (thumbnail.sample, thumbnail.subject): thumbnail
        for thumbnail in thumbnails
        if thumbnail.role == "evidence"
    }
    return {
        "threshold": MIN_CONFIDENCE,
        "count": len(label_errors),
        "cards": [
            (error, by_role["suspect"].get(error.sample), evidence.get((error.sample, error.prediction)))
            for error in label_errors[:GALLERY_SIZE]
        ],
        "classes": [
            (thumbnail, evidence[thumbnail.sample, thumbnail.subject])
            for thumbnail in by_role["class"].values()
        ],
        "colorization": next((thumbnail.subject for thumbnail in by_role["suspect"].values()), None),
        "examples": [thumbnail for thumbnail in thumbnails if thumbnail.role == "example"],
    }
