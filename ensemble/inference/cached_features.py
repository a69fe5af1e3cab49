"""Classifying test data through the run's feature store, so that each image passes a network once."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from ensemble.artifacts.run_record import RunRecord
from tasks.colorizations.builtin import count_planes
from tasks.data.covariates import append_covariates
from tasks.data.dataset import Dataset
from tasks.features.store import MAX_TUNED_VALUE_COUNT, FeatureStore, get_test_variant
from tasks.inference.fold_models import FoldModels, Outputs
from tasks.runtime.device import as_tensor


def compute_cached_outputs(
    directory: Path,
    record: RunRecord,
    models: FoldModels,
    dataset: Dataset,
    heads: Sequence[str],
    device: torch.device,
    covariates: NDArray[np.float32] | None = None,
) -> Outputs | None:
    """Return the outputs of `models`, or None if their features are too large to store."""
    candidate = models.candidate
    channel_count = count_planes(candidate.colorization, dataset.encoding)
    loaded = models.load_models(channel_count)
    shape = loaded[0].network.get_tta_shape(channel_count)
    if not candidate.recipe.frozen and math.prod(shape) > MAX_TUNED_VALUE_COUNT:
        return None
    weights_digest = record.versions.get(candidate.weights_key, "")
    stores = [
        FeatureStore(
            directory, candidate, dataset.encoding, weights_digest, get_test_variant(candidate, fold)
        )
        for fold in record.folds[: len(loaded)]
    ]
    rows = np.unique(np.concatenate([store.find_missing_rows(dataset.digests) for store in stores]))
    if len(rows):
        new_features = models.compute_features(models.colorize_dataset(dataset, rows), device)
        for store, values in zip(stores, new_features.unbind(1), strict=True):
            store.write_shard([dataset.digests[row] for row in rows], values.contiguous().numpy())
    features = np.stack([store.read_features(dataset.digests) for store in stores], axis=1)
    if covariates is not None:
        features = append_covariates(features, covariates)
    return models.classify_features(as_tensor(features), channel_count, heads)
