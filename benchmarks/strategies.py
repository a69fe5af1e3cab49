"""Ensemble-aware search against random and best-single search, and what searching does to the estimate.

    python -m benchmarks.strategies [--seeds N]

Each point of a small space is really trained, once, on rendered shells. Every search then draws on those
trials and is charged their time, and its ensemble is scored on shells that no trial has seen.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import optuna
import torch
from scipy.special import softmax
from scipy.stats import sem

from benchmarks.replay import SimulatedExecutor, create_ridge_problem, replay_search
from ensemble.config import Selection
from ensemble.pool.readers import read_pool
from ensemble.scoring.fusion import fuse_logits
from ensemble.scoring.metrics import compute_score
from ensemble.selection.build import build_ensemble
from ensemble.selection.selector import select_members
from search.config.settings import Settings
from search.strategies.objective import ScreeningObjective
from search.strategies.proposer import CandidateProposer
from tasks.backbones.pretrained import download_weights
from tasks.colorizations.builtin import colorize_dataset
from tasks.data.dataset import load_dataset
from tasks.data.folds import assign_folds
from tasks.data.resize import Shape
from tasks.data.synthetic import render_shells
from tasks.discovery.layout import Layout
from tasks.discovery.scan import list_samples
from tasks.runtime.cli import raise_gc_threshold
from tasks.runtime.device import get_default_device
from tasks.training.runner import TrialRunner
from tasks.training.trial import Split
from tests.trials import run_trials

INNER, OUTER, SHAPE = 420, 420, Shape(32, "pad")
SPACE = {
    "colorizations": ["normals", "percentile", "hsvpp", "means"],
    "backbones": ["resnet18", "mobilenetv2"],
    "sizes": [32],
    "drop_stages": [1, 2],
    "epochs": [5, 5],
    "rate_factor": [1, 1],
    "turns": [4, 1],
    "mirror": [False],
    "wobble": [0, 45],
    "shift": [0],
}


def use_ensemble_gain(stack):
    """Use the product's objective, from the first candidate after the portfolio."""
    stack.enter_context(patch.object(CandidateProposer, "is_adaptive", lambda *_: True))


def use_random_points(stack):
    """Sample at random, and train every candidate on every fold."""
    use_ensemble_gain(stack)
    stack.enter_context(
        patch("optuna.samplers.TPESampler", lambda seed, **_: optuna.samplers.RandomSampler(seed))
    )
    stack.enter_context(patch.object(ScreeningObjective, "compute_gain", lambda *_: 1.0))


def use_single_score(stack):
    """Optimize each candidate's own F1, and prune those below the median after their first fold."""
    scores = {}

    def compute_gain(objective, candidate, pool):
        for other in filter(objective.is_screened, [*pool, candidate]):
            scores[other] = compute_score(
                "f1_macro", softmax(objective.read_logits(other)[0], 1), objective.labels
            )
        return scores[candidate] - np.median(list(scores.values())) + 1e-9

    use_ensemble_gain(stack)
    stack.enter_context(patch.object(ScreeningObjective, "compute_gain", compute_gain))


def create_shells_problem(directory):
    """Return the inner data, its folds, the outer labels, and train_cached(candidate, fold)."""
    manifest = list_samples(render_shells(directory, INNER + OUTER, 64), Layout())
    dataset = load_dataset(manifest, [SHAPE])
    inner = replace(
        dataset, ids=dataset.ids[:INNER], labels=dataset.labels[:INNER], digests=dataset.digests[:INNER]
    )
    folds, labels = (
        assign_folds(inner, 3, 0),
        np.array([dataset.classes.index(label) for label in dataset.labels]),
    )
    torch.set_num_threads(1)
    runner, weights = TrialRunner(get_default_device()), cache(download_weights)
    colorize = cache(lambda name: colorize_dataset(name, dataset.stacks[SHAPE], dataset.encoding))

    @cache
    def train_cached(candidate, fold):
        split = Split(
            labels,
            np.concatenate([folds, np.full(OUTER, fold)]),
            len(dataset.classes),
            np.arange(len(labels)),
        )
        inputs = split, colorize(candidate.colorization), weights(candidate.backbone)
        started = time.thread_time()
        (logits,) = run_trials(runner, candidate, [fold], *inputs)[0].logits.values()
        return logits[:-OUTER], time.thread_time() - started, logits[-OUTER:]

    return (
        inner,
        folds,
        labels[INNER:],
        lambda candidate, fold: train_cached(candidate.model_copy(update={"seed": 0}), fold),
    )


def estimate_score(run, steered=()):
    return build_ensemble(read_pool(run), Selection(), steered).estimate.score


def format_cell(values, style=".3f"):
    return f"{np.mean(values):{style}} ± {sem(values):.3f}"


def compare(directory, seeds):
    dataset, folds, outer_labels, train_cached = create_shells_problem(directory / "shells")
    print("| search | members | outer F1 | less random | estimate − outer |")
    print("|---|---:|---:|---:|---:|")
    outer = {}
    for name, configure in {
        "random": use_random_points,
        "best single": use_single_score,
        "ensemble-aware": use_ensemble_gain,
    }.items():
        rows = []
        for seed in range(seeds):
            run, settings = directory / f"{name}{seed}", Settings(budget="60s", seed=seed, space=SPACE)
            with ExitStack() as stack:
                configure(stack)
                executor = SimulatedExecutor(lambda *trial: train_cached(*trial)[:2])
                replay = replay_search(run, dataset, folds, settings, executor)
            candidates = {
                member: candidate
                for candidate in replay.run_directory.list_complete_candidates()
                for member in candidate.members.values()
            }
            members = select_members(read_pool(run), Selection())
            fused = [
                fuse_logits(members, [train_cached(candidates[m.name], fold)[2] for m in members])
                for fold in range(3)
            ]
            rows.append(
                [
                    len(candidates),
                    compute_score("f1_macro", np.mean(fused, 0), outer_labels),
                    estimate_score(run),
                ]
            )
        sizes, outer[name], estimates = np.transpose(rows)
        gaps = (
            format_cell(outer[name] - outer["random"], "+.3f"),
            format_cell(estimates - outer[name], "+.3f"),
        )
        print(
            f"| {name} | {sizes.mean():.1f} | {format_cell(outer[name])} | {' | '.join(gaps)} |", flush=True
        )


def shuffled(directory, seeds):
    rows = []
    for seed in range(seeds):
        dataset, folds, train = create_ridge_problem(seed)
        settings = Settings(budget="40s", seed=seed, space={"epochs": [2, 2]})
        replay = replay_search(
            directory / f"shuffled{seed}", dataset, folds, settings, SimulatedExecutor(train)
        )
        rows.append(
            [
                len(replay.attempts),
                estimate_score(replay.run_directory.path, replay.run_directory.record.steered),
                estimate_score(replay.run_directory.path),
            ]
        )
    tried, left_out, every = np.transpose(rows)
    print(f"\nShuffled labels, chance 0.333, {tried.mean():.0f} candidates a search:")
    print(f"estimate {format_cell(left_out)}; with the steered members {format_cell(every)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--only", choices=["compare", "shuffled"])
    arguments = parser.parse_args()
    raise_gc_threshold()
    with tempfile.TemporaryDirectory() as directory:
        for part in compare, shuffled:
            if arguments.only in (None, part.__name__):
                part(Path(directory), arguments.seeds)


if __name__ == "__main__":
    main()
