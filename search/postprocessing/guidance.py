"""Running the analyses of `ensemble.guidance` on a run's cached features."""

from itertools import batched

import numpy as np
import torch

from ensemble.arrays import Floats
from ensemble.artifacts.guidance import Guidance
from ensemble.artifacts.schema import Ensemble
from ensemble.guidance.confounders import MAX_SAMPLE_COUNT, find_confounders, is_categorical
from ensemble.guidance.learning_curve import compute_learning_curve
from ensemble.guidance.probe import Probe, select_features, standardize_features
from ensemble.pool.pool import Pool
from ensemble.scoring.metrics import get_metric
from search.storage.backbone_store import BackboneStore
from search.storage.run_directory import RunDirectory
from search.strategies.feature_source import derive_frozen_candidate
from tasks.colorizations.builtin import colorize_dataset
from tasks.features.store import FeatureStore
from tasks.recipe import Candidate
from tasks.runtime.heartbeat import Heartbeat
from tasks.training.runner import TrialRunner

_SHARD_SIZE = 256


def compute_guidance(
    run_directory: RunDirectory,
    pool: Pool,
    ensemble: Ensemble,
    backbone_store: BackboneStore,
    device: torch.device,
) -> Guidance | None:
    """Return the confounders and the learning curve, or None without cached features or categorical columns.

    Missing features are extracted only for the samples that the search for confounders reads.
    """
    covariates = {name.casefold() for name in run_directory.record.settings["covariates"]}
    # A covariate is an intended input, so it is not a confounder.
    columns = {header: cells for header, cells in pool.columns.items() if header.casefold() not in covariates}
    candidate = derive_frozen_candidate(run_directory.list_complete_candidates())
    store = run_directory.open_features(candidate)
    digests = run_directory.data.dataset.digests
    missing_rows = store.find_missing_rows(digests)
    if len(missing_rows):
        if not any(map(is_categorical, columns.values())):
            return None
        digests = digests[:MAX_SAMPLE_COUNT]
        missing_rows = missing_rows[missing_rows < len(digests)]
        _extract_features(run_directory, store, candidate, missing_rows.tolist(), backbone_store, device)
    metric = get_metric(ensemble, pool.classes)
    scored = pool.get_scored_mask(ensemble.unscored)
    rows = slice(len(digests))
    probe = Probe(
        standardize_features(_read_features(store, digests)),
        pool.labels[rows],
        run_directory.split.folds[rows],
        np.arange(len(digests)) if pool.groups is None else pool.groups[rows],
        len(pool.classes),
        lambda probabilities, labels: metric.score(probabilities, labels, scored),
    )
    return Guidance(
        metric=ensemble.metric,
        confounders=tuple(find_confounders(probe, columns, metric.sign)),
        learning_curve=tuple(compute_learning_curve(probe)) if len(digests) == len(pool.samples) else (),
    )


def _read_features(store: FeatureStore, digests: list[str]) -> Floats:
    """Return `select_features` of every sample, without holding all of the stored features at once."""
    parts = map(store.read_features, batched(digests, 16 * _SHARD_SIZE, strict=False))
    return np.concatenate([select_features(part.reshape(len(part), -1)) for part in parts])


def _extract_features(
    run_directory: RunDirectory,
    store: FeatureStore,
    candidate: Candidate,
    rows: list[int],
    backbone_store: BackboneStore,
    device: torch.device,
) -> None:
    dataset = run_directory.data.dataset
    runner = TrialRunner(device)
    for shard in batched(rows, _SHARD_SIZE, strict=False):
        stacks = dataset.read_stacks(candidate.recipe.shape, np.array(shard))
        channels = colorize_dataset(candidate.colorization, stacks, dataset.encoding)
        features = runner.extract_features(
            candidate, channels, backbone_store.get_weights(candidate), Heartbeat()
        )
        store.write_shard([dataset.digests[row] for row in shard], features)
