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
from tasks.io.atomic import write_atomic
from tasks.runtime.text import get_natural_sort_key


@dataclass(frozen=True)
class Predictions:
    """Prediction results. Every field except `classes` and `notes` has one entry per sample."""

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

    @property
    def out_of_distribution(self) -> Mask:
        return self.ood_scores > 1

    @property
    def has_ood_scores(self) -> bool:
        return not np.isnan(self.ood_scores).all()

    def _get_sample_fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("classes", "notes")}

    def take_rows(self, rows: Ints) -> Predictions:
        fields: dict[str, Any] = {
            name: [values[row] for row in rows] if isinstance(values, list) else values[rows]
            for name, values in self._get_sample_fields().items()
        }
        return replace(self, **fields)

    @staticmethod
    def concatenate(parts: Sequence[Predictions]) -> Predictions:
        fields: dict[str, Any] = {}
        for name in [*parts[0]._get_sample_fields(), "notes"]:
            values = [getattr(part, name) for part in parts]
            fields[name] = list(chain(*values)) if isinstance(values[0], list) else np.concatenate(values)
        return replace(parts[0], **fields)

    def get_review_mask(self, min_confidence: float) -> Mask:
        mask: Mask = (self.probabilities.max(axis=1) < min_confidence) | self.out_of_distribution
        return mask

    def count_by_group(self, is_excluded: Mask) -> dict[str, Ints]:
        """Return each group's sample count per class, followed by its count of excluded samples."""
        class_count = len(self.classes)
        columns = np.where(is_excluded, class_count, self.probabilities.argmax(axis=1))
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
    predicted = [classes[index] for index in probabilities.argmax(axis=1)]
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
        [name, label, row.max(), *row, *extra_values]
        for name, label, row, *extra_values in zip(
            predictions.ids, predicted, probabilities, *columns.values(), strict=True
        )
    )
    write_table(
        path, ["sample", "prediction", "confidence", *(f"p_{name}" for name in classes), *columns], rows
    )


def write_table(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(_format_cell, row) for row in rows)
    write_atomic(path, buffer.getvalue())


def _format_cell(value: object) -> str:
    return f"{value:.8g}" if isinstance(value, float | np.floating) else _escape_csv_formula(str(value))


def _escape_csv_formula(name: str) -> str:
    """Return `name`, escaped if a spreadsheet would evaluate it. A number such as -1 is unchanged."""
    return f"'{name}" if re.match(r"[=@\t\r]|[-+](?![\d.]*$)", name) else name
