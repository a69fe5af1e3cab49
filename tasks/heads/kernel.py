"""Kernel ridge regression on blocks of features.

Heads on the same feature subset share one standardization and one set of support vectors. Folds share them
too: the standardization reads no label. The constants were selected by cross-validation on the training
splits of the benchmark suite.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tasks.heads.base import (
    CHUNK_SIZE,
    FitProblem,
    FitResult,
    HeadFamily,
    HeadParameters,
    ParameterGroups,
    flatten_features,
)
from tasks.heads.kernel_solver import KernelSolver, compute_kernel, compute_squares, estimate_solver_seconds
from tasks.models.network import Network
from tasks.models.pooling import FeatureBlock, FeatureRole


class FeatureSubset(NamedTuple):
    roles: set[FeatureRole]
    typical_fraction: float  # Of all features, for estimates of time.
    is_ranked: bool = False  # Whether a feature is replaced by its rank, which suits skewed distributions.


_SUBSETS = {
    "depth_features": FeatureSubset({"final", "depth"}, 0.72),
    "final_features": FeatureSubset({"final"}, 0.12),
    "outlier_features": FeatureSubset({"outlier"}, 0.28),
    "rank_features": FeatureSubset({"final", "depth"}, 1, is_ranked=True),
    "covariate_features": FeatureSubset({"covariate"}, 0),
    "joint_features": FeatureSubset({"final", "depth", "covariate"}, 0.72),
}
_COVARIATE_WEIGHT = 1 / 3  # In distances, relative to that of all image features.
_RANK_INTERVAL_COUNT = 16
_RANK_BATCH_SIZE = 4  # Intervals at once. More take more memory, and fewer take longer to export.
_MAX_RANK_SAMPLE_COUNT = 4096


class KernelHead(NamedTuple):
    subset: str
    gamma: float  # Multiplies the mean squared difference of standardized features. 0 is a linear kernel.
    penalty: float


KERNEL_HEADS = {
    "kernel_rank": KernelHead("rank_features", gamma=0.2, penalty=0.03),
    "kernel_linear": KernelHead("depth_features", gamma=0, penalty=0.2),
    "kernel_rbf": KernelHead("depth_features", gamma=0.2, penalty=0.03),
    "kernel_final": KernelHead("final_features", gamma=0.3, penalty=0.06),
    "kernel_outlier": KernelHead("outlier_features", gamma=0.2, penalty=0.05),
    "probe": KernelHead("final_features", gamma=0, penalty=0.2),
}
_HEADS = KERNEL_HEADS | {
    "kernel_covariates": KernelHead("covariate_features", gamma=0.2, penalty=0.5),
    "kernel_joint": KernelHead("joint_features", gamma=0.2, penalty=0.1),
}


class KernelHeads(HeadFamily):
    def fit(self, names: Sequence[str], problem: FitProblem) -> list[FitResult]:
        features = flatten_features(problem.features)
        blocks = [*problem.blocks] * problem.features.shape[1]
        mean, std = _compute_mean_and_std(features)
        results = [FitResult({}, {}) for _ in problem.fits]

        def fit_subset(subset: str) -> None:
            columns, scale = _select_columns(std, blocks, _SUBSETS[subset].roles)
            if "covariate" in _SUBSETS[subset].roles:
                scale = _rescale_covariates(std, blocks, columns, scale)
            standardization = {"columns": columns, "mean": mean[columns], "scale": scale}
            if _SUBSETS[subset].is_ranked:
                standardization["knots"] = _compute_knots(standardization, features)
            solver = KernelSolver(problem, features, partial(_standardize, standardization))
            for name in names:
                head = _HEADS[name]
                if head.subset != subset:
                    continue
                for result, solution in zip(results, solver.solve(head.gamma, head.penalty), strict=True):
                    result.parameters[name] = {"coefficients": solution.coefficients}
                    if solution.logits is not None:
                        result.logits[name] = solution.logits
            for result, fit in zip(results, problem.fits, strict=True):
                result.parameters[subset] = standardization | {"support": solver.get_support(fit)}

        for subset in dict.fromkeys(_HEADS[name].subset for name in names):
            fit_subset(subset)
        return results

    def predict(self, name: str, network: Network, parameters: ParameterGroups, features: Tensor) -> Tensor:
        head = _HEADS[name]
        subset = parameters[head.subset]
        inputs = _standardize(subset, flatten_features(features.cpu()))
        support = subset["support"].float()
        products = inputs @ support.T / support.shape[1]
        kernel = compute_kernel(head.gamma, products, compute_squares(inputs), compute_squares(support))
        return ((kernel.double() + 1) @ parameters[name]["coefficients"]).float()

    def list_parameter_groups(self, name: str) -> list[str]:
        return [name, _HEADS[name].subset]

    def estimate_seconds(
        self, names: Sequence[str], sample_count: int, feature_count: int, fold_count: int
    ) -> float:
        return sum(
            estimate_solver_seconds(
                head_count, sample_count, _SUBSETS[subset].typical_fraction * feature_count, fold_count
            )
            for subset, head_count in Counter(_HEADS[name].subset for name in names).items()
        )


def _compute_mean_and_std(features: Tensor) -> tuple[Tensor, Tensor]:
    mean = features.mean(0)
    squares = torch.zeros_like(mean)
    for chunk in features.split(CHUNK_SIZE):
        squares += (chunk - mean).square_().sum(0)
    return mean, (squares / len(features)).sqrt()


def _select_columns(
    std: Tensor, blocks: Sequence[FeatureBlock], roles: set[FeatureRole]
) -> tuple[Tensor, Tensor]:
    """Return the columns with one of `roles`, and a scale under which each block has the same weight."""
    block_columns = torch.arange(len(std)).split([block.width for block in blocks])
    selected = [columns for columns, block in zip(block_columns, blocks, strict=True) if block.role in roles]
    columns = torch.cat(selected)
    mean_width = len(columns) / len(selected)
    # The lower bound stops a feature that is almost constant from scaling to huge values.
    scales = [
        (std[block] + 0.1 * std[block].mean() + 1e-6) * (len(block) / mean_width) ** 0.5 for block in selected
    ]
    return columns, torch.cat(scales)


def _rescale_covariates(
    std: Tensor, blocks: Sequence[FeatureBlock], columns: Tensor, scale: Tensor
) -> Tensor:
    """Return a scale that gives the covariates their weight, and that they share.

    With a scale for each of its categories, one column would outweigh any numeric one.
    """
    is_covariate = torch.cat([torch.full((width,), role == "covariate") for role, width in blocks])[columns]
    variances = (std[columns] / scale).square()
    weight = _COVARIATE_WEIGHT * variances[~is_covariate].sum() + 1e-6
    shared_scale = (std[columns][is_covariate].square().sum() / weight).sqrt() + 1e-6
    scale = torch.where(is_covariate, shared_scale, scale)
    return scale * (std[columns] / scale).square().mean().sqrt().clamp(min=1e-6)


def _standardize(subset: HeadParameters, features: Tensor) -> Tensor:
    inputs = features.index_select(1, subset["columns"]).sub_(subset["mean"]).div_(subset["scale"])
    if "knots" not in subset:
        return inputs
    knots = subset["knots"]
    # The lower bound keeps the rank continuous where knots are equal.
    widths = (knots[1:] - knots[:-1]).clamp(min=1e-3)
    ranks = torch.zeros_like(inputs)
    for start in range(0, len(widths), _RANK_BATCH_SIZE):
        intervals = slice(start, start + _RANK_BATCH_SIZE)
        ranks += (inputs[:, None] - knots[:-1][intervals]).div_(widths[intervals]).clamp_(0, 1).sum(1)
    return (ranks / len(widths) - 0.5) * 12**0.5  # Uniform values then have unit variance.


def _compute_knots(subset: HeadParameters, features: Tensor) -> Tensor:
    """Return evenly spaced quantiles (knots, columns) of the standardized features."""
    inputs = _standardize(subset, features[:: -(-len(features) // _MAX_RANK_SAMPLE_COUNT)])
    positions = torch.linspace(0, len(inputs) - 1, _RANK_INTERVAL_COUNT + 1).round().long()
    return inputs.sort(0).values[positions]
