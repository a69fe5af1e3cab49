"""Scoring the predictions for labelled samples."""

import numpy as np

from ensemble.artifacts.schema import Fusion, TestScore
from ensemble.inference.predictions import Predictions
from ensemble.scoring.bootstrap import score_with_interval
from ensemble.scoring.class_scores import estimate_rates, score_class
from ensemble.scoring.confusion import pack_confusion
from ensemble.scoring.metrics import get_metric
from tasks.data.folds import encode_values


def score_predictions(ensemble: Fusion, predictions: Predictions) -> TestScore:
    """Return the score of predictions whose labels are all classes of the run. A unit counts once."""
    predictions = predictions.merge_units()
    classes = ensemble.classes
    probabilities = predictions.probabilities
    predicted = predictions.predicted
    labels = np.array([classes.index(label) for label in predictions.labels])
    groups = encode_values([group or row for row, group in enumerate(predictions.groups)])
    scored = np.array([name not in ensemble.unscored for name in classes])
    metric = get_metric(ensemble, classes)
    index = classes.index(ensemble.positive or classes[-1])
    is_positive = labels == index
    class_scores = None
    if ensemble.positive or len(classes) == 2:
        class_scores = score_class(probabilities[:, index], is_positive, groups)
    return TestScore(
        **score_with_interval(
            metric, probabilities, labels, groups, scored, predictions.threshold
        ).model_dump(),
        accuracy=float(np.mean(predicted == labels)),
        samples=len(labels),
        confusion=pack_confusion(predicted, labels, classes),
        auc=class_scores.auc if class_scores else None,
        rates=estimate_rates(predicted == index, is_positive, groups) if ensemble.positive else None,
    )
