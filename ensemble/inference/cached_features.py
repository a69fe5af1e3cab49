"""Classifying test data through the run's feature store, so that each image passes a network once."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch

from ensemble.artifacts.run_record import RunRecord
from tasks.data.dataset import Dataset
from tasks.features.store import TEST_VARIANT, FeatureStore
from tasks.inference.fold_models import FoldModels, Outputs
from tasks.runtime.device import as_tensor

_MAX_STORED_VALUES = 2**15  # For each sample and candidate.


def compute_cached_outputs(
    directory: Path,
    record: RunRecord,
    models: FoldModels,
    dataset: Dataset,
    heads: Sequence[str],
    device: torch.device,
) -> Outputs | None:
    """Return the outputs of `models`, or None if their features are too large to store."""
    candidate = models.candidate
    channel_count = models.count_channels(dataset.encoding)
    loaded = models.load_models(channel_count)
    shape = loaded[0].network.get_tta_shape(channel_count)
    if candidate.recipe.frozen:
        weights_digest = record.versions.get(candidate.weights_key, "")
    elif len(loaded) * math.prod(shape) <= _MAX_STORED_VALUES:
        weights_digest = str(models.compute_network_checksum(channel_count))
    else:
        return None
    store = FeatureStore(directory, candidate, dataset.encoding, weights_digest, TEST_VARIANT)
    if len(rows := store.find_missing_rows(dataset.digests)):
        features = models.compute_features(models.colorize_dataset(dataset, rows), device)
        store.write_shard([dataset.digests[row] for row in rows], features.flatten(1, 2).numpy())
    features = as_tensor(store.read_features(dataset.digests)).view(-1, len(loaded), *shape)
    return models.classify_features(features, channel_count, heads)
