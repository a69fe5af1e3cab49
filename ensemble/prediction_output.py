"""What `ensemble-search predict` writes and prints for each sample, and the scores of labelled samples."""

from itertools import compress
from pathlib import Path

import numpy as np

from ensemble.arrays import Mask
from ensemble.artifacts.fingerprints import find_training_copies
from ensemble.inference.classifier import Classifier
from ensemble.inference.predictions import Predictions, write_predictions
from ensemble.report.console import format_score_with_accuracy, format_threshold, list_class_scores
from ensemble.scoring.metrics import METRICS
from tasks.runtime.messages import result_logger
from tasks.runtime.text import format_count, format_list


def write_samples(
    out: Path,
    classifier: Classifier,
    predictions: Predictions,
    has_groups: bool,
    min_confidence: float | None,
    sets: Mask | None,
) -> None:
    extra_columns: dict[str, list[object]] = {"group": list(predictions.groups)} if has_groups else {}
    if classifier.record.encoding.bits > 8 or predictions.outside_range.any():
        extra_columns["outside_range"] = list(predictions.outside_range)
    review = None if min_confidence is None else predictions.get_review_mask(min_confidence)
    write_predictions(out, predictions, extra_columns, sets, review)
    unit_text = ", one for each unit," if any(predictions.units) else ""
    result_logger.info(f"Wrote {format_count(len(predictions.ids), 'prediction')}{unit_text} to {out}")
    ensemble = classifier.ensemble
    if ensemble.threshold is not None:
        result_logger.info(format_threshold(ensemble))
        if ensemble.unit and not any(predictions.units):
            result_logger.info("Note: That threshold was set for whole units, and not for single samples.")
    if len(predictions.ids) == 1:
        result_logger.info(
            f"{predictions.classes[predictions.predicted[0]]} ({predictions.confidence[0]:.3f})"
        )
    if outside_ids := [
        name
        for name, is_outside in zip(predictions.ids, predictions.outside_range, strict=True)
        if is_outside
    ]:
        result_logger.info(
            f"Marked as far outside the run's range ({len(outside_ids):,}): {format_list(outside_ids)}"
        )
    if predictions.has_ood_scores:
        result_logger.info(
            f"Unknown samples (out_of_distribution): {_format_fraction(predictions.out_of_distribution)}; "
            "about 5% is usual for samples like the training data"
        )
    if sets is not None:
        result_logger.info(
            f"A prediction set has {sets.sum(axis=1).mean():.2f} classes on average. "
            f"Sets with one class: {_format_fraction(sets.sum(axis=1) == 1)}"
        )
    if review is not None:
        unknown_text = " or unknown" if predictions.has_ood_scores else ""
        result_logger.info(
            f"Left for review, with a confidence below {min_confidence:g}{unknown_text}: "
            f"{_format_fraction(review)}"
        )


def _format_fraction(mask: Mask) -> str:
    return f"{mask.sum():,} of {len(mask):,} ({mask.mean():.1%})"


def print_scores(
    classifier: Classifier, samples: Predictions, min_confidence: float | None, sets: Mask | None
) -> None:
    """Print the scores of the labelled `samples`, or of their units, for which `sets` then has its rows."""
    predictions = samples.merge_units()
    noun = "unit" if any(samples.units) else "sample"

    def print_score(mask: Mask, subset_description: str) -> None:
        if mask.any():
            score = classifier.score_predictions(predictions.take_rows(np.flatnonzero(mask)))
            metric = METRICS[classifier.ensemble.metric].title
            result_logger.info(f"{metric} on {subset_description}: {format_score_with_accuracy(score)}")
            for line in list_class_scores(classifier.ensemble, score, f"on {subset_description}"):
                result_logger.info(line)

    if any(samples.labels) and (unlabelled_count := predictions.labels.count(None)):
        count_text = format_count(unlabelled_count, noun)
        result_logger.info(f"Not scored, since the label is missing or mixed: {count_text}")
    is_labelled = np.array([label in predictions.classes for label in predictions.labels])
    if not is_labelled.any():
        return
    if unknown_labels := sorted(set(filter(None, predictions.labels)) - set(predictions.classes)):
        result_logger.info(f"Not scored, since the run has no such class: {format_list(unknown_labels, 20)}")
    reasons = find_training_copies(
        classifier.fingerprints, samples.digests, samples.descriptors, samples.labels
    )
    is_copy = np.array(list(map(bool, reasons)))
    if any(samples.units):
        is_copy = np.isin(predictions.ids, list(map(str, compress(samples.units, is_copy))))
    is_copy &= is_labelled
    if is_copy.any():
        count_text = format_count(int(is_copy.sum()), noun)
        result_logger.info(f"Not scored, as copies or near copies of training samples: {count_text}")
    is_scored = is_labelled & ~is_copy
    print_score(is_scored, format_count(int(is_scored.sum()), noun))
    if not is_scored.any():
        return
    labels = [predictions.classes.index(label) for label in compress(predictions.labels, is_scored)]
    if absent_classes := [
        predictions.classes[index] for index in np.setdiff1d(range(len(predictions.classes)), labels)
    ]:
        result_logger.info(
            f"No sample is labelled {format_list(absent_classes)}. Predicting one lowers an average."
        )
    if min_confidence is not None:
        is_confident = is_scored & ~predictions.get_review_mask(min_confidence)
        print_score(is_confident, f"the {is_confident.sum():,} of them not left for review")
    if sets is not None:
        result_logger.info(
            f"Sets that hold the label: {_format_fraction(sets[np.flatnonzero(is_scored), labels])}"
        )
