"""Carrying a fine-tuned trial over to updated data. It never saw its fold, so it only scores new samples."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tasks.models.checkpoint import Arrays, serialize_checkpoint
from tasks.models.network import Network
from tasks.models.reference import REFERENCE, compute_embeddings, create_reference
from tasks.recipe import Candidate
from tasks.runtime.device import as_tensor
from tasks.runtime.heartbeat import Heartbeat
from tasks.training.fitting import compute_trial_logits, flatten_parameters
from tasks.training.trial import Split, Trial


@dataclass(frozen=True)
class StoredTrial:
    weights: Arrays
    logits: dict[str, NDArray[np.float32]]  # By pixel digest: (heads, classes).
    stored_digests: list[str]  # Of all samples that the run had, in their order.
    fold_digests: list[str]  # Of the samples that the fold has now, in their order.

    def find_new_positions(self) -> list[int]:
        """Return the indices into `fold_digests` of the samples that have no logits."""
        return [index for index, digest in enumerate(self.fold_digests) if digest not in self.logits]


def rescore_trial(
    candidate: Candidate,
    fold: int,
    split: Split,
    stored: StoredTrial,
    new_channels: NDArray[np.generic] | None,
    device: torch.device,
    heartbeat: Heartbeat,
) -> Trial:
    """Return the trial for the samples of `split`. `new_channels` are those of `find_new_positions`."""
    parameters: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, array in stored.weights.items():
        head, name = key.split("/", 1) if "/" in key else ("", key)
        parameters[head][name] = as_tensor(array)
    logits = dict(stored.logits)
    embeddings = {}
    if reference := parameters.get(REFERENCE):  # Format 1 has none.
        reference_digests = [stored.stored_digests[row] for row in reference["rows"].tolist()]
        embeddings = dict(zip(reference_digests, reference["embeddings"].float(), strict=True))
    if new_channels is not None:
        network = Network(candidate, new_channels.shape[1], split.class_count, None)
        network.load_state_dict(parameters[""])
        network.to(device)
        features = network.extract_features(
            as_tensor(new_channels), torch.arange(len(new_channels)), heartbeat
        )
        new_digests = [stored.fold_digests[index] for index in stored.find_new_positions()]
        new_logits = compute_trial_logits(network, parameters, features)
        logits |= zip(new_digests, np.stack(list(new_logits.values()), axis=1), strict=True)
        embeddings |= zip(new_digests, compute_embeddings(features), strict=True)

    weights = dict(stored.weights)
    if reference:
        rows = np.flatnonzero(split.folds == fold).tolist()
        pairs = zip(rows, stored.fold_digests, strict=True)
        by_row = {row: embeddings[digest] for row, digest in pairs if digest in embeddings}
        values = torch.stack(list(by_row.values()))
        weights |= flatten_parameters(
            create_reference(values, torch.tensor(list(by_row)), as_tensor(split.units))
        )
    fold_logits = np.stack([logits[digest] for digest in stored.fold_digests], axis=1)
    head_logits = dict(zip(candidate.members, fold_logits, strict=True))
    return Trial(fold, head_logits, serialize_checkpoint(candidate, weights))
