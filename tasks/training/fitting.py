"""Fitting a trial's heads on features, and evaluating them on its held-out fold."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tasks.heads import compute_head_logits, fit_heads
from tasks.kernel_heads import LEAVE_OUT_LOGITS, HeadParameters
from tasks.models.checkpoint import serialize_checkpoint
from tasks.models.network import Network
from tasks.models.reference import compute_embeddings, create_reference
from tasks.pretrained import Weights
from tasks.recipe import Candidate
from tasks.runtime.device import as_tensor, map_in_threads
from tasks.runtime.heartbeat import Heartbeat
from tasks.training.trial import HeadLogits, Split, Trial

_NO_FOLD = -1  # Holds out no sample.


def compute_class_weights(labels: Tensor, class_count: int, balance: float) -> Tensor:
    """Return `count ** -balance` for each class, scaled so that the mean sample weight is 1."""
    weights = torch.bincount(labels, minlength=class_count).clamp(min=1).float() ** -balance
    return weights / weights[labels].mean()


def require_finite(*tensors: Tensor) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise FloatingPointError("training diverged to NaN; lower the recipe's rate or head_rate")


def split_indices(split: Split, fold: int) -> tuple[Tensor, Tensor]:
    """Return the training indices and the validation indices."""
    return as_tensor(np.flatnonzero(split.folds != fold)), as_tensor(np.flatnonzero(split.folds == fold))


def compute_trial_logits(
    network: Network, parameters: dict[str, HeadParameters], features: Tensor
) -> HeadLogits:
    logits = {head: compute_head_logits(head, network, parameters, features) for head in network.recipe.heads}
    require_finite(features, *logits.values())
    return {head: values.numpy() for head, values in logits.items()}


def flatten_parameters(parameters: dict[str, HeadParameters]) -> Weights:
    """Return the arrays of a weights file, named `head/name`."""
    return {
        f"{head}/{name}": tensor.contiguous().numpy()
        for head, tensors in parameters.items()
        for name, tensor in tensors.items()
    }


def fit_frozen_trials(
    candidate: Candidate,
    folds: Sequence[int],
    split: Split,
    network: Network,
    features: Tensor,
    thread_count: int,
    heartbeat: Heartbeat,
) -> list[Trial]:
    """Return one trial for each of `folds`. features: (samples, orientations, views, features)."""
    recipe = candidate.recipe
    units = as_tensor(split.units)

    def fit_fold(fold: int) -> Trial:
        train_indices, validation_indices = split_indices(split, fold)
        labels = as_tensor(split.labels)[train_indices]
        class_weights = compute_class_weights(labels, split.class_count, recipe.balance)
        seed = candidate.get_trial_seed(fold)
        if fold == _NO_FOLD:
            parameters = fit_heads(network, features, labels, class_weights, seed, units)
            logits = {
                head: parameters[head].pop(LEAVE_OUT_LOGITS).numpy()
                for head in recipe.heads
                if LEAVE_OUT_LOGITS in parameters.get(head, ())
            }
            return Trial(fold, logits, serialize_checkpoint(candidate, flatten_parameters(parameters)))
        parameters = fit_heads(network, features[train_indices], labels, class_weights, seed)
        validation_features = features[validation_indices]
        reference = create_reference(compute_embeddings(validation_features), validation_indices, units)
        # With `refit`, prediction uses only the heads that were fitted on all folds.
        stored = flatten_parameters(reference if recipe.refit else parameters | reference)
        logits = compute_trial_logits(network, parameters, validation_features)
        return Trial(fold, logits, serialize_checkpoint(candidate, stored))

    trials = []
    for trial in map_in_threads(fit_fold, [_NO_FOLD] * recipe.refit + [*folds], thread_count):
        heartbeat.record()
        trials.append(trial)
    if not recipe.refit:
        return trials
    refitted, *trials = trials
    return [
        replace(
            trial,
            refit_weights=refitted.weights if trial is trials[0] else None,
            refit_logits={
                head: logits[split.folds == trial.fold] for head, logits in refitted.logits.items()
            },
        )
        for trial in trials
    ]
