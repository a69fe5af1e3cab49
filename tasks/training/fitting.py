"""Fitting a trial's heads on features, and evaluating them on its held-out fold."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tasks.backbones.pretrained import Weights
from tasks.heads.base import CHUNK_SIZE, NO_FOLD, Fit, FitProblem, FitResult, HeadParameters
from tasks.heads.registry import compute_head_logits, solve_problem
from tasks.models.checkpoint import serialize_checkpoint
from tasks.models.network import Network
from tasks.models.pooling import FeatureBlock
from tasks.models.reference import MAX_REFERENCE_COUNT, compute_embeddings, create_reference
from tasks.recipe import Candidate
from tasks.runtime.device import as_tensor
from tasks.runtime.heartbeat import Heartbeat
from tasks.training.trial import HeadLogits, Split, Trial


def compute_class_weights(labels: Tensor, class_count: int, balance: float) -> Tensor:
    """Return `count ** -balance` for each class, scaled so that the mean sample weight is 1."""
    weights = torch.bincount(labels, minlength=class_count).clamp(min=1).float() ** -balance
    return weights / weights[labels].mean()


def require_finite(*tensors: Tensor) -> None:
    if not all(chunk.isfinite().all() for tensor in tensors for chunk in tensor.split(CHUNK_SIZE)):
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
    require_finite(features)
    labels = as_tensor(split.labels)
    units = as_tensor(split.units)
    sample_folds = as_tensor(split.folds)
    fits = [
        Fit(
            fold,
            compute_class_weights(labels[sample_folds != fold], split.class_count, recipe.balance),
            candidate.get_trial_seed(fold),
        )
        for fold in ([NO_FOLD, *folds] if recipe.refit else folds)
    ]
    class_weights = compute_class_weights(labels, split.class_count, recipe.balance)
    problem = FitProblem(
        features,
        [*network.feature_blocks, FeatureBlock("covariate", recipe.covariate_width)],
        labels,
        class_weights,
        sample_folds,
        fits,
        units,
        thread_count,
        heartbeat,
    )
    results = dict(zip([fit.fold for fit in fits], solve_problem(recipe.heads, problem), strict=True))
    refitted = results.get(NO_FOLD, FitResult({}, {}))

    def create_trial(fold: int) -> Trial:
        parameters, logits = results[fold]
        _, rows = split_indices(split, fold)
        for head in recipe.heads:
            if head not in logits:
                logits[head] = torch.cat(
                    [
                        compute_head_logits(head, network, parameters, features[chunk])
                        for chunk in rows.split(CHUNK_SIZE)
                    ]
                )
        require_finite(*logits.values())
        reference = create_reference(compute_embeddings(features[rows[:MAX_REFERENCE_COUNT]]), rows, units)
        # With `refit`, prediction uses only the heads that were fitted on all folds.
        stored = flatten_parameters(reference if recipe.refit else parameters | reference)
        refit_weights = None
        if recipe.refit and fold == folds[0]:
            refit_weights = serialize_checkpoint(candidate, flatten_parameters(refitted.parameters))
        return Trial(
            fold,
            {head: logits[head].numpy() for head in recipe.heads},
            serialize_checkpoint(candidate, stored),
            refit_weights,
            {head: values[rows].numpy() for head, values in refitted.logits.items()},
        )

    return problem.map_items(create_trial, folds)
