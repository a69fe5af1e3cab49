"""Pools of frozen members for any rows of a data set, from features that are extracted once."""

import re
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.suite import GROUP_PATTERNS
from ensemble.pool.pool import Pool
from search.config.settings import Settings
from search.storage.backbone_store import BackboneStore
from search.strategies.frozen_candidates import list_frozen_candidates
from search.strategies.portfolio import FrozenEntry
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
                logits[-1][:, folds == trial.fold] = trial.logits[head], trial.refit_logits[head]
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
