"""Scoring a run's test data, also for a new selection: from the stored features and without the images."""

from pathlib import Path

import numpy as np
import torch

from ensemble.artifacts.columns import read_columns
from ensemble.artifacts.holdout_samples import GROUP_REASON, read_test_samples, store_test_probabilities
from ensemble.artifacts.paths import ENSEMBLE_FILE, TEST_PREDICTIONS_FILE
from ensemble.artifacts.schema import Ensemble, Student, copy_test_results, write_ensemble
from ensemble.artifacts.student_versions import replace_ensemble
from ensemble.inference.classifier import Classifier
from ensemble.inference.predictions import Predictions, write_predictions
from ensemble.pool.units import read_test_units
from tasks.data.dataset import Dataset
from tasks.runtime.errors import InputError
from tasks.runtime.messages import logger


def score_test_samples(
    run: Path, classifier: Classifier, predictions: Predictions, *, writes_csv: bool = True
) -> dict[str, object]:
    """Return the test fields of ensemble.json for the predictions of the run's stored test samples.

    The probabilities of an ensemble, but not those of a student, are stored in the run.
    """
    samples, units = read_test_units(run, classifier.ensemble.unit)
    predictions = classifier.pool_units(predictions, units) if units else predictions
    reasons = [sample.excluded for sample in samples]
    if isinstance(classifier.ensemble, Ensemble):
        store_test_probabilities(run, predictions.probabilities.tolist())
        if writes_csv:
            write_predictions(run / TEST_PREDICTIONS_FILE, predictions, {"excluded": reasons})
    rows = np.flatnonzero([not reason for reason in reasons])
    group_member_count = sum(reason.startswith(GROUP_REASON) for reason in reasons)
    return {
        "test": classifier.score_predictions(predictions.take_rows(rows)) if len(rows) else None,
        "test_copies": len(reasons) - len(rows) - group_member_count,
        "test_group_members": group_member_count,
    }


def replace_and_rescore(directory: Path, previous: Ensemble | Student, ensemble: Ensemble) -> Ensemble:
    """Make `ensemble` the run's own, and return it with its score on the test samples of `previous`.

    It has no test score if a member's weights or test features are not stored.
    """
    replace_ensemble(directory, ensemble)
    try:
        results = _score_stored_features(directory)
    except InputError as error:
        logger.info(f"Note: There is no test score until the search runs with --test again. {error}")
        return ensemble
    ensemble = copy_test_results(previous, ensemble).model_copy(update=results)
    write_ensemble(directory / ENSEMBLE_FILE, ensemble)
    return ensemble


def _score_stored_features(directory: Path) -> dict[str, object]:
    """Return the test fields of ensemble.json, and write test.csv unless the user has a file of that name."""
    samples = read_test_samples(directory)
    classifier = Classifier(directory, torch.device("cpu"))
    dataset = Dataset(
        ids=[sample.sample for sample in samples],
        labels=[sample.label for sample in samples],
        classes=list(classifier.record.classes),
        groups=[sample.group or "" for sample in samples],
        digests=[sample.pixels for sample in samples],
        stacks={},
        encoding=classifier.record.encoding,
    )
    columns = read_columns(directory, dataset.ids, "test")
    predictions = classifier.classify_dataset(dataset, use_feature_store=True, columns=columns)
    is_absent = not (directory / TEST_PREDICTIONS_FILE).exists(follow_symlinks=False)
    return score_test_samples(directory, classifier, predictions, writes_csv=is_absent)
