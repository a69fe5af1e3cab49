"""Predicted classes and probabilities, and their CSV files."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ensemble.arrays import Floats, Ints, Mask
from ensemble.pool.units import get_common_value, list_unit_rows
from ensemble.scoring.thresholds import Threshold, predict_classes
from tasks.io.atomic import write_atomic
from tasks.runtime.text import get_natural_sort_key


@dataclass(frozen=True)
class Predictions:
    """Prediction results. Every field except `classes`, `notes` and `threshold` has one entry per sample."""

    ids: list[str]
    classes: tuple[str, ...]
    probabilities: Floats  # (samples, classes)
    outside_range: Mask
    ood_scores: Floats  # Above 1 for a sample unlike the training data. NaN for a model of format 1.
    neighbor_rows: Ints  # (samples, neighbors), the nearest training samples' rows in samples.parquet
    labels: list[str | None]
    groups: list[str | None]
    digests: list[str]  # Digests of the decoded pixels.
    descriptors: list[bytes]  # To find near copies.
    notes: list[str]  # Messages about skipped or anomalous samples.
    logits: Floats  # (samples, folds, members, classes), until units are pooled; then (samples, 0)
    units: list[str | None]  # The samples of a unit have the same probabilities.
    threshold: Threshold | None

    @property
    def predicted(self) -> Ints:
        """Return the index of each sample's predicted class."""
        return predict_classes(self.probabilities, self.threshold)

    @property
    def confidence(self) -> Floats:
        """Return the probability of each sample's predicted class."""
        return self.probabilities[np.arange(len(self.ids)), self.predicted]

    @property
    def out_of_distribution(self) -> Mask:
        return self.ood_scores > 1

    @property
    def has_ood_scores(self) -> bool:
        return not np.isnan(self.ood_scores).all()

    def _get_sample_fields(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("classes", "notes", "threshold")
        }

    def take_rows(self, rows: Ints) -> Predictions:
        fields: dict[str, Any] = {
            name: [values[row] for row in rows] if isinstance(values, list) else values[rows]
            for name, values in self._get_sample_fields().items()
        }
        return replace(self, **fields)

    def merge_units(self) -> Predictions:
        """Return one row for each unit, with its name as the id. A label or group that varies is None."""
        if not any(self.units):
            return self
        rows_by_name = list_unit_rows(list(map(str, self.units)))
        unit_rows = list(rows_by_name.values())
        return replace(
            self.take_rows(np.array([rows[0] for rows in unit_rows])),
            ids=list(rows_by_name),
            labels=[get_common_value(self.labels, rows, None) for rows in unit_rows],
            groups=[get_common_value(self.groups, rows, None) for rows in unit_rows],
            outside_range=np.array([self.outside_range[rows].any() for rows in unit_rows]),
            ood_scores=np.array([np.median(self.ood_scores[rows]) for rows in unit_rows]),
        )

    @staticmethod
    def concatenate(parts: Sequence[Predictions]) -> Predictions:
        fields: dict[str, Any] = {}
        for name in [*parts[0]._get_sample_fields(), "notes"]:
            values = [getattr(part, name) for part in parts]
            fields[name] = list(chain(*values)) if isinstance(values[0], list) else np.concatenate(values)
        return replace(parts[0], **fields)

    def get_review_mask(self, min_confidence: float) -> Mask:
        mask: Mask = (self.confidence < min_confidence) | self.out_of_distribution
        return mask

    def count_by_group(self, is_excluded: Mask) -> dict[str, Ints]:
        """Return each group's sample count per class, followed by its count of excluded samples."""
        class_count = len(self.classes)
        columns = np.where(is_excluded, class_count, self.predicted)
        counts: dict[str, Ints] = defaultdict(lambda: np.zeros(class_count + 1, np.int64))
        for group, column in zip(self.groups, columns, strict=True):
            counts[group or ""][column] += 1
        return {group: counts[group] for group in sorted(counts, key=get_natural_sort_key)}


def write_predictions(
    path: Path,
    predictions: Predictions,
    extra_columns: Mapping[str, Iterable[object]] | None = None,
    sets: Mask | None = None,
    review: Mask | None = None,
) -> None:
    """Write predictions as CSV, with `extra_columns` after the probabilities.

    sets: (samples, classes). The prediction is empty for samples in the mask `review`.
    """
    classes = predictions.classes
    probabilities = predictions.probabilities
    columns = dict(extra_columns or {})
    predicted = [classes[index] for index in predictions.predicted]
    if predictions.has_ood_scores:
        columns["ood_score"] = predictions.ood_scores.astype(float).round(4)
        columns["out_of_distribution"] = predictions.out_of_distribution
    if sets is not None:
        sizes = sets.sum(axis=1)
        columns["prediction_set"] = [
            "|".join(classes[index] for index in (-row).argsort(kind="stable")[:size])
            for row, size in zip(probabilities, sizes, strict=True)
        ]
        columns["set_size"] = sizes
    if review is not None:
        columns["review"] = review
        predicted = [
            "" if needs_review else name for name, needs_review in zip(predicted, review, strict=True)
        ]
    rows = (
        [name, label, confidence, *row, *extra_values]
        for name, label, confidence, row, *extra_values in zip(
            predictions.ids, predicted, predictions.confidence, probabilities, *columns.values(), strict=True
        )
    )
    write_table(
        path, ["sample", "prediction", "confidence", *(f"p_{name}" for name in classes), *columns], rows
    )


def write_table(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a CSV file, with floats rounded to eight digits."""
    write_atomic(path, format_table(header, (map(_round_cell, row) for row in rows)))


def format_table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """Return CSV text in which no cell is a formula. None is an empty cell."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(
        [_escape_csv_formula(cell) if isinstance(cell, str) else cell for cell in row]
        for row in chain([header], rows)
    )
    return buffer.getvalue()


def _round_cell(value: object) -> object:
    return f"{value:.8g}" if isinstance(value, float | np.floating) else value


def _escape_csv_formula(name: str) -> str:
    """Return `name`, escaped if a spreadsheet would evaluate it. A number such as -1 is unchanged."""
    return f"'{name}" if re.match(r"[\t\r]|\s*(?:[=@]|[-+](?![\d.]*(?:\de[-+]?\d+)?\Z))", name) else name
