"""Execution of trials. A trial trains one candidate with one fold held out."""

import gc
import time
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import one_hot

from tasks.colorizations.builtin import COLORIZATIONS
from tasks.heads import fit_heads
from tasks.models.checkpoint import serialize_checkpoint
from tasks.models.network import Network
from tasks.models.reference import compute_embeddings, create_reference
from tasks.pretrained import Weights, convert_to_half
from tasks.recipe import Candidate
from tasks.runtime.device import as_tensor, move_to_device_if_fits
from tasks.runtime.heartbeat import Heartbeat
from tasks.training.features import CachedFeatures, extract_frozen_features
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
    """Run trials sequentially, and cache the latest trainer for reuse by a compatible trial."""

    def __init__(self, device: torch.device, thread_count: int = 1) -> None:
        self.device = device
        self.thread_count = thread_count  # For the batches and folds of a frozen candidate.
        self.trainers: dict[Hashable, Trainer] = {}
        # These three describe the latest `run_trials` call.
        self.training_seconds = 0.0
        self.eager_reason: str | None = None  # Why a GPU ran without a CUDA graph.
        self.new_features: NDArray[np.float32] | None = None  # Frozen features that the cache lacks.

    def run_trials(
        self,
        candidate: Candidate,
        folds: Sequence[int],
        split: Split,
        channels: NDArray[np.generic],
        pretrained: Weights,
        cached: CachedFeatures | None = None,
        heartbeat: Heartbeat | None = None,
    ) -> list[Trial]:
        """Return one trial for each of `folds`. A frozen candidate's trials share one feature extraction."""
        heartbeat = heartbeat or Heartbeat()
        self.training_seconds = 0
        self.eager_reason = None
        self.new_features = None
        if not candidate.recipe.frozen:
            pixels = move_to_device_if_fits(channels, self.device)
            trainer = self._get_or_create_trainer(candidate, pixels, split.class_count, pretrained)
            self.eager_reason = trainer.eager_reason
            return [self._train_fold(candidate, fold, split, trainer, pixels, heartbeat) for fold in folds]
        network = Network(candidate, channels.shape[1], split.class_count, pretrained).to(self.device)
        features = extract_frozen_features(network, channels, cached, self.thread_count, heartbeat)
        require_finite(features)
        if not cached or len(cached.indices) < len(channels):
            self.new_features = features.numpy()
        return fit_frozen_trials(candidate, folds, split, network, features, self.thread_count, heartbeat)

    def _train_fold(
        self,
        candidate: Candidate,
        fold: int,
        split: Split,
        trainer: Trainer,
        pixels: Tensor,
        heartbeat: Heartbeat,
    ) -> Trial:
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
        self.training_seconds += time.monotonic() - start_time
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
            step_settings,
            render_view,
            pixels.shape,
            pixels.dtype,
            class_count,
        )
        if key not in self.trainers:
            self.trainers.clear()
            gc.collect()  # The optimizer is in a reference cycle, which keeps its network alive.
            torch.cuda.empty_cache()
            network = Network(candidate, pixels.shape[1], class_count, pretrained)
            self.trainers[key] = Trainer(network, pixels, self.device)
        self.trainers[key].network.recipe = candidate.recipe
        self.trainers[key].network.colorization = COLORIZATIONS[candidate.colorization]
        return self.trainers[key]
