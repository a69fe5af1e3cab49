"""Unknown-sample detection, prediction sets and corrected proportions, for finished runs of the suite.

    python -m benchmarks.uncertainty OUTPUT_DIRECTORY DATA... [--budget 75s]

OUTPUT_DIRECTORY is that of `benchmarks.suite`, which must have run that budget.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.frozen_pools import extract_candidate, fit_pool, load_samples, predict_logits
from ensemble import load
from ensemble.config import Selection
from ensemble.scoring.confusion import unpack_confusion
from ensemble.scoring.fusion import fuse_logits
from ensemble.selection.build import build_ensemble
from ensemble.uncertainty.conformal import compute_prediction_sets
from ensemble.uncertainty.out_of_distribution import ReferenceSet, score_novelty
from ensemble.uncertainty.proportions import estimate_proportions
from tasks.data.dataset import load_dataset, load_valid_samples
from tasks.discovery.layout import Layout
from tasks.discovery.scan import list_samples
from tasks.models.reference import compute_embeddings

FOREIGN_COUNT = 20  # Of each other data set.
MIXTURE_COUNT = 200
MIXTURE_SIZE = 300


def classify_foreign(classifier, directories):
    """Return predictions for test images of `directories` that have the format of the run, if any do."""
    manifest = list_samples(directories[0] / "test", Layout())
    rng = np.random.default_rng(0)
    samples = [list_samples(directory / "test", Layout()).samples for directory in directories]
    chosen = [values[row] for values in samples for row in rng.permutation(len(values))[:FOREIGN_COUNT]]
    dataset, _ = load_valid_samples(
        replace(manifest, samples=chosen), classifier.shapes, classifier.record.encoding
    )
    return dataset and classifier.classify_dataset(dataset)


def measure_proportion_errors(predicted, labels, confusion, unit_count):
    """Return the mean total variation of raw and of corrected proportions, and the intervals' coverage."""
    rng = np.random.default_rng(0)
    class_count = len(confusion)
    truths = rng.dirichlet(np.full(class_count, 0.5), MIXTURE_COUNT)
    weights = truths[:, labels] / np.bincount(labels)[labels]
    counts = np.array(
        [
            np.bincount(rng.choice(predicted, MIXTURE_SIZE, p=row / row.sum()), minlength=class_count)
            for row in weights
        ]
    )
    estimate, low, high = estimate_proportions(counts, confusion, unit_count)
    errors = [np.abs(values - truths).sum(axis=1).mean() / 2 for values in (counts / MIXTURE_SIZE, estimate)]
    return *errors, np.mean((low - 1e-3 <= truths) & (truths <= high))


def measure_run(run, data, others):
    classifier = load(run)
    test = load_dataset(list_samples(data / "test", Layout()), classifier.shapes, classifier.record.encoding)
    predictions = classifier.classify_dataset(test, use_feature_store=True)
    foreign = classify_foreign(classifier, others)
    labels = np.array([predictions.classes.index(label) for label in predictions.labels])
    validation = classifier.ensemble.validation
    cells = [
        f"{predictions.out_of_distribution.mean():.1%}",
        f"{foreign.out_of_distribution.mean():.0%}" if foreign else "refused",
    ]
    for coverage in 0.9, 0.95:
        sets = compute_prediction_sets(predictions.probabilities, validation.label_probabilities, coverage)
        cells.append(f"{sets[np.arange(len(labels)), labels].mean():.1%} ({sets.sum(axis=1).mean():.1f})")
    confusion = unpack_confusion(validation.confusion, predictions.classes)
    raw, corrected, covered = measure_proportion_errors(
        predictions.probabilities.argmax(axis=1), labels, confusion, validation.unit_count
    )
    return [*cells, f"{raw:.3f}", f"{corrected:.3f}", f"{covered:.0%}"]


def measure_held_out_classes(cache_directory, data):
    """Return the AUROC of `ood_score` and of confidence for test samples of classes that were not trained."""
    dataset = load_samples([data / "train", data / "test"])
    extractions = [extract_candidate(dataset, "dinov2", 112, cache_directory)]
    embeddings = compute_embeddings(extractions[0].features).numpy()
    labels = np.array([dataset.classes.index(label) for label in dataset.labels])
    is_test = np.array([name.startswith("test/") for name in dataset.ids])
    results = []
    for part in range(4):  # Each quarter of the classes is held out in turn.
        is_unknown = labels % 4 == part
        rows = np.flatnonzero(~is_test & ~is_unknown)
        pool = fit_pool(dataset, extractions, rows)
        ensemble = build_ensemble(pool, Selection())
        logits = predict_logits(pool, extractions, rows, np.flatnonzero(is_test))
        member_logits = [logits[pool.members.index(member.name)] for member in ensemble.members]
        confidence = fuse_logits(ensemble.members, member_logits, ensemble.calibration).max(axis=1)
        scores, _ = score_novelty([ReferenceSet(embeddings[rows], rows, rows)], [embeddings[is_test]])
        results.append([roc_auc_score(is_unknown[is_test], values) for values in (scores, -confidence)])
    return np.mean(results, axis=0)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--budget", default="75s")
    arguments = parser.parse_args()
    print(
        "| data | own flagged | foreign flagged | sets at 90% | sets at 95% |"
        f" raw error | corrected | covered |\n|---|{'---:|' * 7}"
    )
    for data in arguments.data:
        run = arguments.output_directory / f"{data.name}-{arguments.budget}"
        cells = measure_run(run, data, [other for other in arguments.data if other != data])
        print(f"| {data.name} | {' | '.join(cells)} |", flush=True)
    for data in arguments.data:
        if data.name in ("pollen", "plankton"):
            distance, confidence = measure_held_out_classes(
                arguments.output_directory / f"{data.name}-classes", data
            )
            print(f"{data.name}, held-out classes: AUROC {distance:.3f}, and {confidence:.3f} by confidence")


if __name__ == "__main__":
    main()
