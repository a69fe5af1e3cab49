"""The class counts and the corrected class proportions of each group, for `predict --by`."""

from pathlib import Path

import numpy as np

from ensemble.artifacts.schema import Validation
from ensemble.inference.predictions import Predictions, write_table
from ensemble.scoring.confusion import unpack_confusion
from ensemble.uncertainty.proportions import estimate_proportions
from tasks.io.atomic import is_output
from tasks.runtime.messages import result_logger
from tasks.runtime.text import format_count

MAX_PRINTED_GROUPS = 50
# Ordinary samples that are flagged lie just above 1, and rare classes are overrepresented among them.
_MAX_COUNTED_OOD_SCORE = 1.2


def write_counts(path: Path, predictions: Predictions, min_confidence: float | None) -> None:
    review_columns = ["review"] if min_confidence is not None or predictions.has_ood_scores else []
    names = [*predictions.classes, *(["for review"] if review_columns else [])]
    counts = {
        group: group_counts[: len(names)]
        for group, group_counts in predictions.count_by_group(
            predictions.get_review_mask(min_confidence or 0)
        ).items()
    }
    header = ["group", "samples", *(f"n_{name}" for name in predictions.classes), *review_columns]
    write_table(
        path, header, ([group, group_counts.sum(), *group_counts] for group, group_counts in counts.items())
    )
    for group, group_counts in list(counts.items())[:MAX_PRINTED_GROUPS]:
        entries = (
            f"{name} {count:,} ({count / group_counts.sum():.0%})"
            for name, count in zip(names, group_counts, strict=True)
            if count
        )
        result_logger.info(f"{group}: {', '.join(entries)}")
    if len(counts) > MAX_PRINTED_GROUPS:
        result_logger.info(f"… and {len(counts) - MAX_PRINTED_GROUPS:,} more")
    result_logger.info(f"Wrote the counts of {format_count(len(counts), 'group')} to {path}")


def write_proportions(path: Path, predictions: Predictions, validation: Validation | None) -> None:
    """Write one row for each group and class. A group that has only unknown samples has no rows.

    Samples of low confidence or with a slightly high `ood_score` count, because the confusion matrix includes
    them too. Without `validation`, the file of an earlier prediction is deleted.
    """
    if not validation:
        if is_output(path, "proportions"):
            path.unlink()
        return
    counts_by_group = predictions.count_by_group(predictions.ood_scores > _MAX_COUNTED_OOD_SCORE)
    counts = {group: values[:-1] for group, values in counts_by_group.items() if values[:-1].any()}
    rows = []
    if counts:
        confusion = unpack_confusion(validation.confusion, predictions.classes)
        proportions = np.stack(
            estimate_proportions(np.array(list(counts.values())), confusion, validation.unit_count), axis=2
        )
        rows = [
            [group, name, count, *values.round(4)]
            for (group, group_counts), group_proportions in zip(counts.items(), proportions, strict=True)
            for name, count, values in zip(predictions.classes, group_counts, group_proportions, strict=True)
        ]
    write_table(path, ["group", "class", "count", "proportion", "low", "high"], rows)
    result_logger.info(f"Wrote proportions, corrected for the confusion matrix, with 95% intervals to {path}")
