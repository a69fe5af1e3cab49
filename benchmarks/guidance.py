"""Confounders, the learning curve and active learning, on frozen DINOv2-S features of training sets.

python -m benchmarks.guidance confounders|curve|suggestions SUITE/NAME/train ... --out DIRECTORY

DIRECTORY keeps one run for each set, so that its features are extracted once.
"""

import argparse
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from scipy.linalg import solve

from ensemble.artifacts.run_record import read_run_record
from ensemble.guidance.confounders import find_confounders
from ensemble.guidance.learning_curve import compute_learning_curve
from ensemble.guidance.probe import Probe, select_features, standardize_features
from ensemble.pool.readers import read_pool
from ensemble.scoring.metrics import METRICS
from search import run_search
from tasks.features.store import FeatureStore
from tasks.models.checkpoint import read_candidate

RECIPE = {"size": 128, "resolution": 112, "fit": "squash", "pooling": "depths", "turns": 1, "balance": 1}
RECIPE |= {"frozen": True, "refit": True, "heads": ["kernel_rbf"]}
SEED_COUNT = 20
F1 = METRICS["f1_macro"]


def load_features(data, run):
    """Return the linear probe, the RBF kernel of all features, and the sample ids."""
    if not (run / "ensemble.json").exists():
        run_search(data, run, backbones=["dinov2"], folds=3, recipe=RECIPE)
    pool = read_pool(run)
    record = read_run_record(run)
    candidate = read_candidate(next(run.glob("weights/*-refit.safetensors")))
    store = FeatureStore(run, candidate, record.encoding, record.versions[candidate.weights_key])
    features = store.read_features(pq.read_table(run / "fingerprint.parquet")["pixels"].to_pylist())[:, 0, 0]
    groups = np.arange(len(features)) if pool.groups is None else pool.groups
    inputs = standardize_features(select_features(features))
    probe = Probe(inputs, pool.labels, pool.folds, groups, len(pool.classes), F1.score)
    inputs = standardize_features(features)
    squares = np.vecdot(inputs, inputs)
    kernel = np.exp(-0.2 * (squares[:, None] + squares - 2 * inputs @ inputs.T)).astype(float) + 1
    return probe, kernel, pool.samples


def predict_kernel(probe, kernel, rows):
    """Return every sample's logits from a head like `kernel_rbf` that is fitted on `rows`."""
    labels = probe.labels[rows]
    weights = 1 / np.bincount(labels)[labels]
    system = kernel[np.ix_(rows, rows)] + np.diag(0.03 * weights.mean() / weights)
    return kernel[:, rows] @ solve(system, np.eye(probe.class_count)[labels], assume_a="pos")


def split_groups(probe, seed):
    """Return the shuffled rows of three quarters of the groups, and the rows of the others."""
    rng = np.random.default_rng(seed)
    is_held_out = rng.permutation(probe.groups.max() + 1)[probe.groups] % 4 == 0
    return rng.permutation(np.flatnonzero(~is_held_out)), np.flatnonzero(is_held_out)


def study_confounders(probe, kernel, ids):
    """A planted site follows the parity of the label for 80% of the groups, and shifts the features."""
    planted_count = 0
    false_counts = []
    for seed in range(SEED_COUNT):
        rng = np.random.default_rng(seed)
        groups = probe.groups
        sites = (probe.labels + (rng.random(groups.max() + 1) < 0.2)[groups]) % 2
        shift = rng.normal(size=probe.features.shape[1])
        features = probe.features + np.outer(sites, 0.2 * shift / np.linalg.norm(shift)).astype(np.float32)
        planted_count += len(find_confounders(replace(probe, features=features), {"": sites.astype(str)}))
        columns = {"shuffled": rng.permutation(sites).astype(str)}
        columns |= {
            str(count): rng.integers(count, size=len(ids))[groups].astype(str) for count in (2, 3, 5, 20)
        }
        false_counts.append(len(find_confounders(replace(probe, features=features), columns)))
    print(f"  planted: {planted_count} of {SEED_COUNT}; random: {sum(false_counts)} of {5 * SEED_COUNT}")
    days = [match[1] if (match := re.search(r"/(\d+-\d+-\d+)_", name)) else "" for name in ids]
    for confounder in find_confounders(probe, {"day": days}):
        print(f"  {len(set(days))} days: {confounder}")


def study_curve(probe, kernel, ids):
    """Compare the slope that half of the groups show with the kernel head's gain from all of them."""
    slopes = []
    gains = []
    for seed in range(SEED_COUNT):
        rows, held_out = split_groups(probe, seed)
        half = rows[
            np.isin(probe.groups[rows], np.random.default_rng(seed).permutation(probe.groups.max() + 1)[::2])
        ]
        arrays = {name: getattr(probe, name)[half] for name in ("features", "labels", "folds", "groups")}
        if curve := compute_learning_curve(replace(probe, **arrays)):
            slopes.append(curve[-1][1] - curve[-2][1])
        before, after = (
            F1.score(predict_kernel(probe, kernel, part)[held_out], probe.labels[held_out])
            for part in (half, rows)
        )
        gains.append(after - before)
    print(f"  slope {np.mean(slopes):+.3f} ± {np.std(slopes):.3f}; next doubling {np.mean(gains):+.3f}")


def suggest_samples(method, logits, kernel, labelled, unlabelled, count):
    if method == "random":
        return unlabelled[:count]
    top_logits = np.sort(logits[unlabelled])
    ranked = unlabelled[np.argsort(top_logits[:, -1] - top_logits[:, -2])]
    if method == "margin":
        return ranked[:count]
    candidates = ranked[: 2 * count]  # Of these, take the ones that are least like any labelled sample.
    similarities = kernel[np.ix_(candidates, labelled)].max(axis=1)
    chosen = []
    for _ in range(count):
        chosen.append(candidates[similarities.argmin()])
        similarities = np.maximum(similarities, kernel[candidates, chosen[-1]])
    return chosen


def study_suggestions(probe, kernel, ids):
    """Label a tenth of the pool at a time. Print the labels saved at the random scores of 30% to 60%."""
    steps = np.arange(1, 7)
    scores = {method: np.zeros((SEED_COUNT, len(steps))) for method in ("random", "margin", "diverse")}
    for method, method_scores in scores.items():
        for seed in range(SEED_COUNT):
            rows, held_out = split_groups(probe, seed)
            count = len(rows) // 10
            labelled = rows[:count]
            for step in range(len(steps)):
                logits = predict_kernel(probe, kernel, labelled)
                method_scores[seed, step] = F1.score(logits[held_out], probe.labels[held_out])
                unlabelled = rows[~np.isin(rows, labelled)]
                labelled = np.append(
                    labelled, suggest_samples(method, logits, kernel, labelled, unlabelled, count)
                )
        curve = method_scores.mean(axis=0)
        needed_steps = np.interp(scores["random"].mean(axis=0), np.maximum.accumulate(curve), steps)
        savings = (1 - needed_steps / steps)[2:]
        print(f"  {method:8} {curve.round(3)}  saved {savings.round(2)}, mean {savings.mean():.0%}")


STUDIES = {"confounders": study_confounders, "curve": study_curve, "suggestions": study_suggestions}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    for data in arguments.data:
        print(data.parent.name, flush=True)
        STUDIES[arguments.study](*load_features(data, arguments.out / data.parent.name))
