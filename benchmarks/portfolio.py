"""Learn the order of the portfolio's frozen entries, and judge it leaving one data set out.

    python -m benchmarks.portfolio CACHE_DIRECTORY TRAINING_DATA... [--entries ID...]

Each entry is fitted on a subsample of each data set, at about half of its largest size. After the first
entry, the one that lowers the mean Brier score most for its cost is added, until none gains `MIN_GAIN`.
Features stay in CACHE_DIRECTORY, so the same command resumes.
"""

import argparse
import re
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import softmax

from benchmarks.suite import GROUP_PATTERNS
from ensemble.pool.pool import Pool
from ensemble.scoring.calibration import fit_calibration, fit_temperatures
from search.config.settings import Settings
from search.storage.backbone_store import BackboneStore
from search.strategies.cost_model import RELATIVE_COSTS
from search.strategies.default_space import list_frozen_colorizations
from search.strategies.frozen_candidates import list_frozen_candidates
from search.strategies.portfolio import PORTFOLIO, FrozenEntry
from tasks.colorizations.builtin import DEFAULT_COLORIZATIONS, colorize_dataset, count_planes
from tasks.data.dataset import load_dataset
from tasks.data.folds import assign_folds, encode_values, find_units
from tasks.discovery.layout import Layout
from tasks.discovery.scan import list_samples
from tasks.features.store import FeatureStore
from tasks.heads import fit_heads
from tasks.models.network import Network
from tasks.recipe import Candidate
from tasks.runtime.device import as_tensor, map_in_threads
from tasks.runtime.heartbeat import Heartbeat
from tasks.runtime.resources import get_core_count
from tasks.training.fitting import compute_class_weights, compute_trial_logits, fit_frozen_trials
from tasks.training.runner import TrialRunner
from tasks.training.trial import Split

FOLD_COUNT = 3
SAMPLE_COUNT = 300
STUDY_SIZE = 116  # In px. An entry is fitted at the nearest of its sizes.
MIXING_WEIGHTS = 0, 0.15, 0.33, 0.5, 0.75
MIN_GAIN = 0.002  # Of the first entry's Brier score.
MIN_COST = 0.1  # Fitting heads, relative to a forward pass of DINOv2-S at the study's size.
CPU = torch.device("cpu")
BACKBONE_STORE = BackboneStore()
RUNNER = TrialRunner(CPU)


class Extraction(NamedTuple):
    candidate: Candidate
    network: Network
    features: torch.Tensor


def load_samples(directories, max_sample_count=None):
    """Return the joined class directories, with their groups. A subsample keeps the class proportions."""
    manifests = [list_samples(directory, Layout(groups="none")) for directory in directories]
    samples = [
        replace(sample, id=f"{directory.name}/{sample.id}")
        for directory, manifest in zip(directories, manifests, strict=True)
        for sample in manifest.samples
    ]
    for pattern in GROUP_PATTERNS:
        if all(matches := [re.search(pattern, sample.id) for sample in samples]):
            samples = [
                replace(sample, group=match[1]) for sample, match in zip(samples, matches, strict=True)
            ]
    rows = order_by_class_fraction(encode_values([sample.label for sample in samples]), seed=0)
    manifest = replace(manifests[0], samples=[samples[row] for row in rows[:max_sample_count]])
    return load_dataset(manifest, [])


def order_by_class_fraction(labels, seed):
    """Return a random order of the rows, of which every prefix has about the same class proportions."""
    rng = np.random.default_rng(seed)
    fractions = np.empty(len(labels))
    for label in np.unique(labels):
        count = np.count_nonzero(labels == label)
        fractions[labels == label] = rng.permutation(count) / count
    return fractions.argsort(kind="stable")


def extract_candidate(dataset, backbone, size, cache_directory, colorization=None, **view):
    """Return the portfolio's candidate of this backbone and size, or None if the images are too small."""
    BACKBONE_STORE.load_optional_weights(backbone)
    entry = FrozenEntry(id="", backbone=backbone, sizes=(16, size), max_time_fraction=1, **view)
    colorization = colorization or DEFAULT_COLORIZATIONS[dataset.encoding.kind]
    candidate, *_ = list_frozen_candidates(entry, colorization, 0, dataset, Settings(), BACKBONE_STORE)
    if candidate.recipe.input_size != size:
        return None
    plane_count = count_planes(colorization, dataset.encoding)
    network = RUNNER.get_frozen_network(candidate, plane_count, BACKBONE_STORE.pretrained[backbone])
    store = FeatureStore(cache_directory, candidate, dataset.encoding, "")
    if len(rows := store.find_missing_rows(dataset.digests)):
        stacks = dataset.read_stacks(candidate.recipe.shape, rows)
        channels = as_tensor(colorize_dataset(colorization, stacks, dataset.encoding))
        batches = torch.arange(len(rows)).split(network.get_batch_size(CPU))
        features = torch.cat(list(map_in_threads(partial(network.extract_features, channels), batches)))
        store.write_shard([dataset.digests[row] for row in rows], features.numpy())
    return Extraction(candidate, network, as_tensor(store.read_features(dataset.digests)))


def fit_pool(dataset, extractions, rows, seed=0):
    """Return the pool that a search of `extractions` would have on these rows of `dataset`."""
    columns = {name: getattr(dataset, name) for name in ("ids", "labels", "digests", "groups")}
    subset = replace(
        dataset, **{name: values and [values[row] for row in rows] for name, values in columns.items()}
    )
    folds = assign_folds(subset, FOLD_COUNT, seed)
    labels = np.array([dataset.classes.index(label) for label in subset.labels])
    split = Split(labels, folds, len(dataset.classes), find_units(subset))
    members = []
    logits = []
    for candidate, network, features in extractions:
        trials = fit_frozen_trials(
            candidate, range(FOLD_COUNT), split, network, features[rows], get_core_count(), Heartbeat()
        )
        for head, member in candidate.members.items():
            members.append(member)
            logits.append(np.empty((2, len(rows), len(dataset.classes)), np.float32))
            for trial in trials:
                logits[-1][:, folds == trial.fold] = (
                    trial.logits[head],
                    (trial.logits | trial.refit_logits)[head],
                )
    fold_logits, refit_logits = np.stack(logits, axis=1)
    groups = encode_values(subset.groups) if subset.groups else None
    return Pool(
        tuple(members),
        tuple(subset.ids),
        tuple(dataset.classes),
        labels,
        fold_logits,
        folds,
        groups,
        refit_logits=refit_logits,
    )


def predict_logits(pool, extractions, train_rows, test_rows):
    """Return the logits (members, test rows, classes) of heads fitted on the pool's `train_rows`."""
    labels = torch.from_numpy(pool.labels)
    class_weights = compute_class_weights(labels, len(pool.classes), balance=1)
    logits = []
    for _, network, features in extractions:
        parameters = fit_heads(network, features[train_rows], labels, class_weights, seed=0)
        logits += compute_trial_logits(network, parameters, features[test_rows]).values()
    return np.array(logits)


class EntryTable:
    """The leave-one-group-out probabilities of each entry on one data set, averaged over its heads."""

    def __init__(self, cache_directory, data, entries):
        dataset = load_samples([data], SAMPLE_COUNT)
        colorizations = list_frozen_colorizations(Settings(), dataset)
        self.probabilities = {}
        for entry in entries:
            extraction = extract_candidate(
                dataset,
                entry.backbone,
                get_study_size(entry),
                cache_directory / data.parent.name,
                entry.get_colorization(colorizations),
                orientation=entry.orientation,
                zoom=entry.zoom,
            )
            if not extraction:
                continue
            pool = fit_pool(dataset, [extraction], np.arange(len(dataset.ids)))
            self.labels = pool.labels
            temperatures = fit_temperatures(pool.refit_logits.mT.copy(), pool.labels)
            self.probabilities[entry.id] = softmax(pool.refit_logits / temperatures[:, None, None], 2).mean(0)

    def compute_brier_score(self, probabilities):
        """Return the score after calibration, with every class weighted equally."""
        calibrated = softmax(np.log(probabilities + 1e-12) * fit_calibration(probabilities, self.labels), 1)
        errors = np.square(calibrated - np.eye(calibrated.shape[1])[self.labels]).sum(axis=1)
        return np.average(errors, weights=1 / np.bincount(self.labels)[self.labels])

    @cache  # noqa: B019
    def mix_entries(self, ids):
        """Return the mixture of `ids`, each added at its best weight."""
        if len(ids) == 1:
            return self.probabilities[ids[0]]
        previous = self.mix_entries(ids[:-1])
        added = self.probabilities.get(ids[-1], previous)
        return min(
            ((1 - weight) * previous + weight * added for weight in MIXING_WEIGHTS),
            key=self.compute_brier_score,
        )

    def compute_relative_error(self, ids):
        return self.compute_brier_score(self.mix_entries(ids)) / self.compute_brier_score(
            self.mix_entries(ids[:1])
        )


def get_study_size(entry):
    return min(entry.sizes, key=lambda size: abs(size - STUDY_SIZE))


def learn_order(tables, costs):
    """Return the ids that pay, in order. The first key of `costs` starts it."""
    order = (next(iter(costs)),)

    def compute_gain(entry_id):
        return np.mean(
            [
                table.compute_relative_error(order) - table.compute_relative_error((*order, entry_id))
                for table in tables
            ]
        )

    while gains := {
        name: gain for name in costs if name not in order and (gain := compute_gain(name)) >= MIN_GAIN
    }:
        order += (max(gains, key=lambda name: gains[name] / costs[name]),)
    return order


def compute_mean_error(table, order, costs):
    """Return the relative error, averaged over budgets from the first entry's cost to that of all."""
    spent = np.cumsum([costs[name] for name in order])
    counts = np.searchsorted(spent, np.geomspace(spent[0], sum(costs.values()), 12) + 1e-9)
    return np.mean([table.compute_relative_error(order[:count]) for count in counts])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cache_directory", type=Path)
    parser.add_argument("data", type=Path, nargs="+")
    entries = {
        entry.id: entry
        for entry in PORTFOLIO.frozen
        if entry.images in ("large", "any") and entry.sizes[0] <= 128 and not entry.adapter_step_count
    }
    parser.add_argument("--entries", nargs="+", choices=entries, default=list(entries))
    arguments = parser.parse_args()
    entries = [entries[name] for name in arguments.entries]
    costs = {
        entry.id: MIN_COST + RELATIVE_COSTS.get(entry.backbone, 0) * (get_study_size(entry) / 112) ** 2
        for entry in entries
    }
    tables = [EntryTable(arguments.cache_directory, data, entries) for data in arguments.data]
    order = learn_order(tables, costs)
    print("| entry | cost | Brier score alone | with those above |\n|---|---:|---:|---:|")
    for name in sorted(costs, key=lambda name: (*order, name).index(name)):
        alone = [
            table.compute_brier_score(table.probabilities[name])
            / table.compute_brier_score(table.mix_entries(order[:1]))
            for table in tables
            if name in table.probabilities
        ]
        ids = (*order[: (*order, name).index(name)], name)
        mixed = np.mean([table.compute_relative_error(ids) for table in tables])
        title = name if name in order else f"{name} (dropped)"
        print(f"| {title} | {costs[name]:.1f} | {np.mean(alone):.2f} | {mixed:.3f} |")
    held_out = [
        (
            compute_mean_error(
                table, learn_order([other for other in tables if other is not table], costs), costs
            ),
            compute_mean_error(table, tuple(costs), costs),
        )
        for table in tables
    ]
    print(
        "Over budgets: {:.3f} in the order learned without the set; {:.3f} as given.".format(
            *np.mean(held_out, 0)
        )
    )


if __name__ == "__main__":
    main()
