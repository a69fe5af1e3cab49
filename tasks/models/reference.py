"""The embeddings of a trial's held-out samples, to which new samples are compared."""

import torch
from torch import Tensor

REFERENCE = "reference"  # The prefix of these arrays in a weights file.
MAX_REFERENCE_COUNT = 4096  # For each fold.
_MAX_DIMENSION_COUNT = 1600  # Every n-th feature of a longer vector gives almost the same distances.


def compute_embeddings(features: Tensor) -> Tensor:
    """Return (samples, dimensions) on the CPU, from features (samples, orientations, views, features)."""
    means = features.mean((1, 2))
    return means[:, :: -(-means.shape[1] // _MAX_DIMENSION_COUNT)].cpu()


def create_reference(embeddings: Tensor, rows: Tensor, units: Tensor) -> dict[str, dict[str, Tensor]]:
    """Return the arrays to store for the dataset's `rows`, which have `embeddings`. units: (all samples,).

    A dataset is sorted by pixel digest, so its first rows are a random subset.
    """
    rows = rows[:MAX_REFERENCE_COUNT]
    embeddings = embeddings[:MAX_REFERENCE_COUNT]
    limit = torch.finfo(torch.float16).max
    return {
        REFERENCE: {"embeddings": embeddings.clamp(-limit, limit).half(), "rows": rows, "units": units[rows]}
    }
