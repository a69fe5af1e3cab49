"""The findings on the sheet's columns: scores by subgroup, confounders, and covariates that leak."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from ensemble.arrays import Ints
from ensemble.artifacts.columns import SplitName
from ensemble.artifacts.guidance import Confounder, Guidance
from ensemble.artifacts.schema import Ensemble
from ensemble.config import MetricName
from ensemble.guidance.confounders import encode_cells, is_categorical, is_determined, predicts_label
from ensemble.pool.pool import Pool
from ensemble.report.findings import Finding
from ensemble.report.next_steps import is_material_gain
from ensemble.report.results import Results
from ensemble.scoring.metrics import METRICS, get_metric
from tasks.data.covariates import normalize_cell, select_columns
from tasks.runtime.text import format_count, format_list, get_natural_sort_key


class SubgroupScore(NamedTuple):
    row_count: int
    score: float  # NaN for a subgroup with one class.
    accuracy: float
    low: float  # The 95% interval of `accuracy`.
    high: float


def build_subgroup_finding(
    results: Mapping[SplitName, Results], ensemble: Ensemble, guidance: Guidance | None
) -> Finding:
    """Return a table for each categorical column, and a warning on the confounder with the largest drop."""
    tables = {
        header: _score_column(header, results, ensemble)
        for header, cells in results["train"].columns.items()
        if is_categorical(cells)
    }
    confounders = {}
    if guidance:
        confounders = {
            item.column: _describe_confounder(item, guidance.metric, results["train"])
            for item in guidance.confounders
        }
    warnings = list(confounders.values())[:1]
    if other_columns := list(confounders)[1:]:
        warnings[0] += f" Further possible confounders, in the report: {format_list(other_columns)}."
    return Finding(
        warnings=warnings,
        section="subgroups" if tables or confounders else "",
        title="Subgroups",
        values={"tables": tables, "confounders": confounders, "splits": list(results)},
    )


def _describe_confounder(confounder: Confounder, metric: MetricName, train: Results) -> str:
    column = confounder.column
    unseen_score = confounder.unseen_score
    control_score = confounder.control_score
    if unseen_score is None or control_score is None:
        return (
            f"The column {column} predicts the label, and these samples allow no score on unseen values of "
            "it. Unless it is derived from the label, the score may measure that column instead."
        )
    text = (
        f"The column {column} predicts the label, and the images reveal it. On unseen values of it, a linear "
        f"probe's {METRICS[metric].title} is {unseen_score:.3f}, against {control_score:.3f} with the column "
        "shuffled within each class."
    )
    # As --groups, a column that varies inside a group would spread that group over several folds.
    pairs = set(zip(train.groups, map(normalize_cell, train.columns.get(column, ())), strict=False))
    if is_material_gain(metric, unseen_score, control_score) and len(pairs) == len(set(train.groups)):
        text += " If new samples will have other values, name it in --groups for a new run."
    return text


def _score_column(
    header: str, results: Mapping[SplitName, Results], ensemble: Ensemble
) -> list[tuple[str, dict[str, SubgroupScore]]]:
    """Return each value of the column, with its score in each split that has it."""
    names: dict[str, str] = {"": ""}  # The first spelling of each normalized value.
    scores = defaultdict[str, dict[str, SubgroupScore]](dict)
    for split, split_results in results.items():
        rows_by_name = defaultdict(list)
        for row, cell in enumerate(split_results.columns.get(header, ())):
            rows_by_name[names.setdefault(normalize_cell(cell), cell)].append(row)
        for name, rows in rows_by_name.items():
            scores[name][split] = _score_rows(split_results, np.array(rows), ensemble)
    return sorted(scores.items(), key=lambda item: get_natural_sort_key(item[0]))


def _score_rows(results: Results, rows: Ints, ensemble: Ensemble) -> SubgroupScore:
    metric = get_metric(ensemble, results.classes)
    labels = results.labels[rows]
    predicted = results.predicted[rows]
    outcomes = predicted.astype(float)
    if metric.uses_probabilities:
        outcomes = metric.extract_outcomes(results.probabilities[rows], labels)
    scored = np.array([name not in ensemble.unscored for name in results.classes])
    score = metric.score_outcomes(outcomes, labels, scored) if np.ptp(labels) else np.nan
    accuracy = float(np.mean(predicted == labels))
    # Jeffreys' interval for the effective number of groups. A bootstrap of every subgroup would take seconds.
    group_sizes = np.unique(results.groups[rows], return_counts=True)[1]
    group_count = len(rows) ** 2 / np.square(group_sizes).sum()
    low, high = betaincinv(accuracy * group_count + 0.5, (1 - accuracy) * group_count + 0.5, [0.025, 0.975])
    return SubgroupScore(len(rows), score, accuracy, min(low, accuracy), max(high, accuracy))


def list_covariate_warnings(pool: Pool, covariates: tuple[str, ...]) -> list[str]:
    """Return warnings on the covariates that restate the label, and those whose empty cells predict it."""
    if pool.folds is None:
        return []
    labels = pool.labels
    groups = np.arange(len(labels)) if pool.groups is None else pool.groups
    label_copies = []
    empty_cell_leaks = []
    for name, cells in zip(covariates, select_columns(covariates, pool.columns), strict=True):
        values = encode_cells(cells)
        if (
            is_categorical(cells)
            and (is_determined(values, by=labels) or is_determined(labels, by=values))
            and predicts_label(values, labels, pool.folds, groups)
        ):
            label_copies.append(name)
        elif predicts_label(np.equal(cells, "").astype(int), labels, pool.folds, groups):
            empty_cell_leaks.append(f"{name} ({format_count(cells.count(''), 'cell')})")
    warnings = []
    if label_copies:
        warnings.append(
            f"The label almost exactly follows {format_list(label_copies)}, which inflates every score. "
            "Remove such columns from --covariates, unless they are known before the label is."
        )
    if empty_cell_leaks:
        warnings.append(
            f"Empty cells predict the label in {format_list(empty_cell_leaks)}, so the score may reflect "
            "which samples were documented. Remove such columns from --covariates, unless new samples will "
            "be documented alike."
        )
    return warnings
