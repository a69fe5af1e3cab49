"""Yule's Q of two members: +1 for identical errors, 0 for independent errors, −1 for disjoint errors."""

import numpy as np

from ensemble.arrays import Floats, Mask


def compute_q_matrix(correct: Mask) -> Floats:
    """Return Q for each pair of rows of correct: (members, samples).

    Q = (N11·N00 − N01·N10) / (N11·N00 + N01·N10). The denominator is zero when a member is always
    correct or always wrong; Q is then 1 if the two agree on every sample, and 0 otherwise.
    """
    indicators = np.asarray(correct, np.float32)
    both = (indicators @ indicators.T).astype(float)
    only_first = indicators.sum(axis=1)[:, None] - both
    only_second = only_first.T
    neither = indicators.shape[1] - both - only_first - only_second
    concordant = both * neither
    discordant = only_first * only_second
    q: Floats = (only_first + only_second == 0).astype(float)
    np.divide(concordant - discordant, concordant + discordant, out=q, where=concordant + discordant > 0)
    return q


def compute_mean_q(correct: Mask) -> float | None:
    """Return the mean Q over all pairs of members, or None for a single member."""
    if len(correct) < 2:
        return None
    return float(compute_q_matrix(correct)[np.triu_indices(len(correct), 1)].mean())
