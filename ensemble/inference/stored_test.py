"""Scoring a new selection on a run's test data, from the stored features and without the images."""

from pathlib import Path

import numpy as np
import torch

from ensemble.artifacts.holdout_samples import read_test_samples
from ensemble.artifacts.paths import ENSEMBLE_FILE, TEST_PREDICTIONS_FILE
from ensemble.artifacts.schema import Ensemble, Student, TestScore, copy_test_results, write_ensemble
from ensemble.artifacts.student_versions import replace_ensemble
from ensemble.inference.classifier import Classifier
from ensemble.inference.predictions import write_predictions
from tasks.data.dataset import Dataset
from tasks.runtime.errors import InputError
from tasks.runtime.messages import logger


def replace_and_rescore(directory: Path, previous: Ensemble | Student, ensemble: Ensemble) -> Ensemble:
    """Make `ensemble` the run's own, and return it with its score on the test samples of `previous`.

    It has no test score if a member's weights or test features are not stored.
    """
    replace_ensemble(directory, ensemble)
    try:
        score = _score_stored_features(directory)
    except InputError as error:
        logger.info(f"Note: There is no test score until the search runs with --test again. {error}")
        return ensemble
    ensemble = copy_test_results(previous, ensemble).model_copy(update={"test": score})
    write_ensemble(directory / ENSEMBLE_FILE, ensemble)
    return ensemble


def _score_stored_features(directory: Path) -> TestScore:
    """Return the test score of ensemble.json, and write test.csv unless the user has a file of that name."""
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
    predictions = classifier.classify_dataset(dataset, use_feature_store=True)
    reasons = [sample.excluded for sample in samples]
    if not (path := directory / TEST_PREDICTIONS_FILE).exists(follow_symlinks=False):
        write_predictions(path, predictions, {"excluded": reasons})
        logger.info(f"Wrote {path}")
    return classifier.score_predictions(predictions.take_rows(np.flatnonzero(np.equal(reasons, ""))))
