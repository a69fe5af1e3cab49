"""The computations of a worker: extracting features, fitting heads and fine-tuning."""

import gc
import math
import time
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import one_hot

from tasks.backbones.pretrained import Weights, convert_to_half
from tasks.colorizations.builtin import COLORIZATIONS
from tasks.features.store import MAX_TUNED_VALUE_COUNT, Features
from tasks.heads import fit_heads
from tasks.models.checkpoint import serialize_checkpoint
from tasks.models.frozen_networks import FrozenNetworks
from tasks.models.network import Network
from tasks.models.reference import compute_embeddings, create_reference
from tasks.recipe import Candidate
from tasks.runtime.device import as_tensor, gather_rows, move_to_device_if_fits, use_full_precision
from tasks.runtime.heartbeat import Heartbeat
from tasks.training.fitting import (
    compute_class_weights,
    compute_trial_logits,
    fit_frozen_trials,
    flatten_parameters,
    require_finite,
    split_indices,
)
from tasks.training.trainer import Trainer
from tasks.training.trial import Split, Trial

FROZEN_NETWORK_COUNT = 2  # The heads of one backbone are fitted while the next one extracts.

# Recipe fields that a captured step does not depend on. A change to any other field needs a new trainer.
_STEP_INDEPENDENT_FIELDS = {
    "epochs",
    "schedule",
    "rate",
    "head_rate",
    "balance",
    "stretch",
    "wobble",
    "shift",
}


class TrialRunner:
    """Runs one computation at a time, and keeps the latest trainer for a compatible trial."""

    def __init__(
        self, device: torch.device, thread_count: int = 1, frozen_networks: FrozenNetworks | None = None
    ) -> None:
        self.device = device
        self.thread_count = thread_count  # For the folds of a frozen candidate.
        self.trainers: dict[Hashable, Trainer] = {}
        self._frozen_networks = frozen_networks or FrozenNetworks(FROZEN_NETWORK_COUNT)
        # These two describe the latest `train_fold` call.
        self.training_seconds = 0.0
        self.eager_reason: str | None = None  # Why a GPU ran without a CUDA graph.

    def get_frozen_network(self, candidate: Candidate, channel_count: int, pretrained: Weights) -> Network:
        # A frozen candidate does not use the linear layer, so its class count is arbitrary.
        return self._frozen_networks.get_network(
            candidate, channel_count, lambda: Network(candidate, channel_count, 2, pretrained).to(self.device)
        )

    def extract_features(
        self,
        candidate: Candidate,
        channels: NDArray[np.generic],
        pretrained: Weights,
        heartbeat: Heartbeat,
        *,
        is_test: bool = False,
    ) -> Features:
        """Return the features of a frozen candidate for colorized samples."""
        network = self.get_frozen_network(candidate, channels.shape[1], pretrained)
        if is_test:
            return self._extract_test_features(network, channels, heartbeat)
        features = network.extract_features(as_tensor(channels), torch.arange(len(channels)), heartbeat).cpu()
        require_finite(features)
        return features.numpy()

    def fit_heads(
        self,
        candidate: Candidate,
        folds: Sequence[int],
        split: Split,
        features: Features,
        channel_count: int,
        pretrained: Weights,
        heartbeat: Heartbeat,
    ) -> list[Trial]:
        """Return a trial of a frozen candidate for each of `folds`."""
        network = self.get_frozen_network(candidate, channel_count, pretrained)
        return fit_frozen_trials(
            candidate, folds, split, network, as_tensor(features), self.thread_count, heartbeat
        )

    def extract_tuned_features(self, channels: NDArray[np.generic], heartbeat: Heartbeat) -> Features | None:
        """Return test features from the network of the latest `train_fold`, unless they are too large."""
        [trainer] = self.trainers.values()
        if math.prod(trainer.network.get_tta_shape(channels.shape[1])) > MAX_TUNED_VALUE_COUNT:
            return None
        return self._extract_test_features(trainer.network, channels, heartbeat)

    @use_full_precision()
    @torch.no_grad()
    def _extract_test_features(
        self, network: Network, channels: NDArray[np.generic], heartbeat: Heartbeat
    ) -> Features:
        """Compute in float32, so that the test score is that of `predict`."""
        network.eval()
        batches = []
        for rows in torch.arange(len(channels)).split(network.get_batch_size(self.device)):
            heartbeat.record()
            batches.append(
                network.compute_tta_features(gather_rows(as_tensor(channels), rows, self.device)).cpu()
            )
        return torch.cat(batches).numpy()

    def train_fold(
        self,
        candidate: Candidate,
        fold: int,
        split: Split,
        channels: NDArray[np.generic],
        pretrained: Weights,
        heartbeat: Heartbeat,
    ) -> Trial:
        """Fine-tune `candidate` on the other folds, and score `fold`."""
        pixels = move_to_device_if_fits(channels, self.device)
        trainer = self._get_or_create_trainer(candidate, pixels, split.class_count, pretrained)
        self.eager_reason = trainer.eager_reason
        network = trainer.network
        labels = as_tensor(split.labels)
        train_indices, validation_indices = split_indices(split, fold)
        train_labels = labels[train_indices]
        class_weights = compute_class_weights(train_labels, split.class_count, candidate.recipe.balance)
        seed = candidate.get_trial_seed(fold)
        start_time = time.monotonic()
        trainer.fit(
            pixels,
            one_hot(labels, split.class_count),
            train_indices,
            class_weights[train_labels],
            seed,
            heartbeat,
        )
        weights = convert_to_half(network.state_dict())
        self.training_seconds = time.monotonic() - start_time
        # The logits must come from the rounded weights, because those are stored.
        network.load_state_dict({name: as_tensor(array) for name, array in weights.items()})
        parameters = {}
        if set(candidate.recipe.heads) != {"linear"}:
            train_features = network.extract_features(pixels, train_indices, heartbeat).cpu()
            require_finite(train_features)
            parameters = fit_heads(network, train_features, train_labels, class_weights, seed)
        features = network.extract_features(pixels, validation_indices, heartbeat)
        reference = create_reference(compute_embeddings(features), validation_indices, as_tensor(split.units))
        content = serialize_checkpoint(candidate, weights | flatten_parameters(parameters | reference))
        return Trial(fold, compute_trial_logits(network, parameters, features), content)

    def _get_or_create_trainer(
        self, candidate: Candidate, pixels: Tensor, class_count: int, pretrained: Weights
    ) -> Trainer:
        render_view = COLORIZATIONS[candidate.colorization].show
        step_settings = candidate.recipe.model_dump_json(exclude=_STEP_INDEPENDENT_FIELDS)
        key = (
            candidate.backbone,
            candidate.weights,
            candidate.code,
            step_settings,
            render_view,
            pixels.shape,
            pixels.dtype,
            class_count,
        )
        if key not in self.trainers:
            self.trainers.clear()
            self._frozen_networks.clear()
            gc.collect()  # The optimizer is in a reference cycle, which keeps its network alive.
            torch.cuda.empty_cache()
            network = Network(candidate, pixels.shape[1], class_count, pretrained)
            self.trainers[key] = Trainer(network, pixels, self.device)
        self.trainers[key].network.recipe = candidate.recipe
        self.trainers[key].network.colorization = COLORIZATIONS[candidate.colorization]
        return self.trainers[key]
