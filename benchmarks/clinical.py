"""Thresholds, units and ordered grades, on real data with frozen features.

    python -m benchmarks.clinical threshold CACHE_DIRECTORY DATA --positive CLASS [--unit]
    python -m benchmarks.clinical kappa CACHE_DIRECTORY SHEETS

For `threshold`, DATA holds train/ and test/. They are joined and split again, two to one, keeping groups
whole. With --unit, each group is also scored as a unit. For `kappa`, SHEETS holds train.csv and test.csv.
Use one CACHE_DIRECTORY for each data set. It keeps the features and the finished splits.
"""

import argparse
import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import timm
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import cohen_kappa_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.portfolio import FOLD_COUNT, extract_candidate, fit_pool, load_samples, predict_logits
from benchmarks.suite_baselines import compute_outputs, load_images
from ensemble.config import Selection
from ensemble.pool.units import average_rows, list_unit_rows
from ensemble.report.console import format_estimate
from ensemble.scoring.bootstrap import bootstrap_scores, compute_interval, get_resampling_units
from ensemble.scoring.fusion import apply_calibration, fuse_logits
from ensemble.scoring.metrics import METRICS, compute_score
from ensemble.selection.build import build_ensemble
from tasks.data.dataset import load_dataset
from tasks.data.folds import assign_folds, encode_values
from tasks.discovery.layout import Layout
from tasks.discovery.scan import list_samples

TARGET_SENSITIVITY = 0.95


def predict_probabilities(ensemble, pool, model_logits):
    """Return the probabilities of model_logits: (fold models, members, rows, classes)."""
    indices = [pool.members.index(member.name) for member in ensemble.members]
    scores = np.mean([fuse_logits(ensemble.members, logits[indices]) for logits in model_logits], axis=0)
    return apply_calibration(scores, ensemble.calibration)


def measure_split(dataset, extractions, split, positive, has_units):
    """Return named measurements of one split."""
    is_test = assign_folds(dataset, 3, seed=split // 3) == split % 3
    rows = np.flatnonzero(~is_test)
    test_rows = np.flatnonzero(is_test)
    labels = np.array([dataset.classes.index(label) for label in dataset.labels])[test_rows]
    pool = fit_pool(dataset, extractions, rows)
    pool = replace(pool, columns={"group": [dataset.groups[row] for row in rows]})
    refit_logits = predict_logits(pool, extractions, rows, test_rows)[None]
    fold_rows = [np.flatnonzero(pool.folds != fold) for fold in range(FOLD_COUNT)]
    fold_logits = np.array(
        [
            predict_logits(pool.take_subset(rows=part), extractions, rows[part], test_rows)
            for part in fold_rows
        ]
    )
    cases = {
        "refitted": (pool, None, refit_logits, labels),
        "fold models averaged": (replace(pool, refit_logits=None), None, fold_logits, labels),
    }
    results = {}
    if has_units:
        unit_rows = list(list_unit_rows([dataset.groups[row] for row in test_rows]).values())
        unit_logits = np.moveaxis(average_rows(np.moveaxis(refit_logits, 2, 0), unit_rows), 0, 2)
        unit_labels = labels[[part[0] for part in unit_rows]]
        cases["units"] = pool, "group", unit_logits, unit_labels
        ensemble = build_ensemble(pool, Selection(unit="group"))
        score = compute_score("f1_macro", predict_probabilities(ensemble, pool, unit_logits), unit_labels)
        results["units: macro F1"] = [score, *ensemble.estimate.model_dump().values()]
    index = dataset.classes.index(positive)
    for name, (case_pool, unit, logits, case_labels) in cases.items():
        selection = Selection(unit=unit, positive=positive, sensitivity=TARGET_SENSITIVITY)
        ensemble = build_ensemble(case_pool, selection)
        is_predicted = predict_probabilities(ensemble, pool, logits)[:, index] >= ensemble.threshold
        rates = is_predicted[case_labels == index].mean(), 1 - is_predicted[case_labels != index].mean()
        for rate, (rate_name, estimate) in zip(rates, ensemble.rates, strict=True):
            results[f"{name}: {rate_name}"] = [rate, *estimate.model_dump().values()]
    return results


def measure_thresholds(arguments):
    dataset = load_samples([arguments.data / "train", arguments.data / "test"])
    extractions = [extract_candidate(dataset, arguments.backbone, arguments.size, arguments.cache_directory)]
    measurements = defaultdict(list)
    for split in range(arguments.splits):
        path = arguments.cache_directory / f"{arguments.backbone}-{arguments.size}-split{split}.json"
        if not path.exists():
            results = measure_split(dataset, extractions, split, arguments.positive, arguments.unit)
            path.write_text(json.dumps(results))
        for name, values in json.loads(path.read_text()).items():
            measurements[name].append(values)
    print("| | test, mean ± s.d. | estimate | interval holds the test score | and its mean |")
    print("|---|---:|---:|---:|---:|")
    for name, values in measurements.items():
        test, estimate, low, high = np.transpose(values)
        coverages = (f"{np.mean((low <= value) & (value <= high)):.0%}" for value in (test, test.mean()))
        cells = name, f"{test.mean():.3f} ± {test.std(ddof=1):.3f}", f"{estimate.mean():.3f}", *coverages
        print(f"| {' | '.join(cells)} |")


def predict_with_probe(paths, labels, is_test, size):
    """Return the classes of the test rows from the probe of `suite_baselines`, at `size` px."""
    model = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=size)
    features = compute_outputs(model, load_images(paths, size, None, None))
    head = make_pipeline(
        StandardScaler(), LogisticRegression(alpha=10, class_weight="balanced", max_iter=1000)
    )
    return head.fit(features[~is_test], labels[~is_test]).predict(features[is_test])


def measure_kappa(arguments):
    layout = Layout(label_column="grade", groups="patient")
    train, test = (list_samples(arguments.data / name, layout) for name in ("train.csv", "test.csv"))
    dataset = load_dataset(replace(train, samples=train.samples + test.samples), [])
    is_test = np.isin(dataset.ids, [sample.id for sample in test.samples])
    rows = np.flatnonzero(~is_test)
    labels = np.array([dataset.classes.index(label) for label in dataset.labels])
    extractions = [extract_candidate(dataset, arguments.backbone, arguments.size, arguments.cache_directory)]
    pool = fit_pool(dataset, extractions, rows)
    ensemble = build_ensemble(pool, Selection(metric="kappa"))
    print(f"cross-validated: {format_estimate(ensemble.estimate)}")
    logits = predict_logits(pool, extractions, rows, np.flatnonzero(is_test))
    paths = [sample.files[0] for sample in dataset.samples]
    predictions = {
        "ensemble": predict_probabilities(ensemble, pool, [logits]).argmax(axis=1),
        "probe": predict_with_probe(paths, labels, is_test, arguments.size),
    }
    patients = get_resampling_units(encode_values(dataset.groups)[is_test])
    draws = bootstrap_scores(
        METRICS["kappa"], np.array([*predictions.values()]), labels[is_test], patients, None
    )
    scores = [
        cohen_kappa_score(labels[is_test], classes, weights="quadratic") for classes in predictions.values()
    ]
    for name, score, values in zip(
        [*predictions, "difference"],
        [*scores, scores[0] - scores[1]],
        [*draws, draws[0] - draws[1]],
        strict=True,
    ):
        print(f"test, {name}: {format_estimate(compute_interval(score, values, patients))}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    studies = {"threshold": measure_thresholds, "kappa": measure_kappa}
    parser.add_argument("study", choices=studies)
    parser.add_argument("cache_directory", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--positive")
    parser.add_argument("--unit", action="store_true")
    parser.add_argument("--backbone", default="dinov2")
    parser.add_argument("--size", type=int, default=112)
    parser.add_argument("--splits", type=int, default=30)
    arguments = parser.parse_args()
    studies[arguments.study](arguments)


if __name__ == "__main__":
    main()
