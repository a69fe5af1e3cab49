"""Kernel ridge regression on blocks of features.

Heads on the same feature subset share one standardization and one set of support vectors. The constants
were selected by cross-validation on the training splits of the benchmark suite.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from tasks.models.pooling import FeatureBlock, FeatureRole

type HeadParameters = dict[str, Tensor]

# Above this sample count, the cubic cost of the exact solution exceeds that of the approximation.
MAX_EXACT_SAMPLES = 6000
APPROXIMATE_SUPPORT_COUNT = 2048
_CHUNK_SIZE = 2048
# The key of each training sample's logits (samples, classes) from a head fitted without the sample's unit.
LEAVE_OUT_LOGITS = "leave_out_logits"

_SUBSET_ROLES: dict[str, set[FeatureRole]] = {
    "depth_features": {"final", "depth"},
    "final_features": {"final"},
    "outlier_features": {"outlier"},
}


class KernelHead(NamedTuple):
    subset: str
    gamma: float  # Multiplies the mean squared difference of standardized features. 0 is a linear kernel.
    penalty: float


KERNEL_HEADS = {
    "kernel_linear": KernelHead("depth_features", gamma=0, penalty=0.2),
    "kernel_rbf": KernelHead("depth_features", gamma=0.2, penalty=0.03),
    "kernel_final": KernelHead("final_features", gamma=0.3, penalty=0.06),
    "kernel_outlier": KernelHead("outlier_features", gamma=0.2, penalty=0.05),
    "probe": KernelHead("final_features", gamma=0, penalty=0.2),
}


def fit_kernel_heads(
    heads: Iterable[str],
    features: Tensor,
    blocks: Sequence[FeatureBlock],
    labels: Tensor,
    class_weights: Tensor,
    units: Tensor | None = None,
) -> dict[str, HeadParameters]:
    """Return the parameters of each kernel head in `heads` and of each feature subset that they use.

    features: (samples, orientations, views, features), whose last axis consists of `blocks`.
    units: (samples,). If given, an exactly solved head also has `LEAVE_OUT_LOGITS`.
    """
    kernel_heads = {name: KERNEL_HEADS[name] for name in heads if name in KERNEL_HEADS}
    flat_features = flatten_features(features)
    is_exact = len(labels) <= MAX_EXACT_SAMPLES
    support_indices = torch.arange(len(labels)) if is_exact else _select_support(labels)
    weights = class_weights.double()[labels]
    targets = one_hot(labels, len(class_weights)).double()
    parameters = {}
    for subset_name in dict.fromkeys(head.subset for head in kernel_heads.values()):
        subset = _fit_standardization(
            flat_features, [*blocks] * features.shape[1], _SUBSET_ROLES[subset_name]
        )
        inputs = _standardize(subset, flat_features)
        # Rounded before the fit, so that the stored half-precision values are the ones that were fitted.
        subset["support"] = inputs[support_indices].half()
        parameters[subset_name] = subset
        support = subset["support"].float()
        subset_heads = {name: head for name, head in kernel_heads.items() if head.subset == subset_name}
        for name, kernel in _compute_kernels(subset_heads, support, support).items():
            head = subset_heads[name]
            if is_exact:
                kernel.diagonal().add_(head.penalty / weights)
                parameters[name] = _solve_exactly(kernel, targets, units)
            else:
                coefficients = _solve_approximately(head, kernel, inputs, support, weights, targets)
                parameters[name] = {"coefficients": coefficients}
    return parameters


def compute_kernel_logits(name: str, parameters: Mapping[str, HeadParameters], features: Tensor) -> Tensor:
    """Return logits (samples, classes) for `features` (samples, orientations, views, features)."""
    head = KERNEL_HEADS[name]
    subset = parameters[head.subset]
    inputs = _standardize(subset, flatten_features(features))
    kernel = _compute_kernels({name: head}, inputs, subset["support"].float())[name]
    return (kernel @ parameters[name]["coefficients"]).float()


def estimate_fit_flops(sample_count: int, feature_count: int) -> float:
    """Return the float32-equivalent operations of fitting every kernel head once."""
    if sample_count <= MAX_EXACT_SAMPLES:
        # The Cholesky factorization runs in float64, at about half the efficiency of a matrix product.
        return sample_count**2 * (2 * feature_count + len(KERNEL_HEADS) * 4 * sample_count / 3)
    support_count = APPROXIMATE_SUPPORT_COUNT
    return 4 * sample_count * support_count * (feature_count + len(KERNEL_HEADS) * support_count)


def flatten_features(features: Tensor) -> Tensor:
    """Average the views. Orientations are concatenated, because averaging them would erase chirality."""
    return (features.mean(2) if features.shape[2] > 1 else features).flatten(1)  # One view needs no copy.


def _fit_standardization(
    features: Tensor, blocks: Sequence[FeatureBlock], roles: set[FeatureRole]
) -> HeadParameters:
    """Return the columns with one of `roles`, and a scale under which each block has the same weight."""
    block_columns = torch.arange(features.shape[1]).split([block.width for block in blocks])
    selected = [columns for columns, block in zip(block_columns, blocks, strict=True) if block.role in roles]
    columns = torch.cat(selected)
    mean = features.mean(0)
    squares = torch.stack([(chunk - mean).square().sum(0) for chunk in features.split(_CHUNK_SIZE)])
    std = (squares.sum(0) / len(features)).sqrt()
    mean_width = len(columns) / len(selected)
    # The lower bound stops a feature that is almost constant from scaling to huge values.
    scales = [
        (std[block] + 0.1 * std[block].mean() + 1e-6) * (len(block) / mean_width) ** 0.5 for block in selected
    ]
    return {"columns": columns, "mean": mean[columns], "scale": torch.cat(scales)}


def _standardize(subset: HeadParameters, features: Tensor) -> Tensor:
    return features.index_select(1, subset["columns"]).sub_(subset["mean"]).div_(subset["scale"])


def _compute_kernels(heads: Mapping[str, KernelHead], inputs: Tensor, support: Tensor) -> dict[str, Tensor]:
    """Return each head's float64 kernel matrix (inputs, support vectors). Adding 1 gives an intercept."""
    products = inputs @ support.T / support.shape[1]
    input_squares, support_squares = (
        torch.linalg.vector_norm(values, dim=1).square() / support.shape[1] for values in (inputs, support)
    )
    distances = input_squares[:, None] + support_squares - 2 * products
    return {
        name: ((-head.gamma * distances).exp() if head.gamma else products).double() + 1
        for name, head in heads.items()
    }


def _solve_exactly(system: Tensor, targets: Tensor, units: Tensor | None) -> HeadParameters:
    factor, error_code = torch.linalg.cholesky_ex(system)
    if error_code:  # With extreme class weights, rounding in the kernel can exceed the penalty.
        return {"coefficients": torch.linalg.solve(system, targets)}
    coefficients = torch.cholesky_solve(targets, factor)
    if units is None:
        return {"coefficients": coefficients}
    # Without the unit u, the residuals on u are inverse[u, u]⁻¹ · coefficients[u], so no refit is needed.
    # The factor's condition number is the square root of the system's, which allows float32.
    inverse = torch.cholesky_inverse(factor.float())
    logits = targets.clone()
    order = units.argsort(stable=True)
    unit_sizes = units.bincount()[units[order]]
    for size in unit_sizes.unique().tolist():
        rows = order[unit_sizes == size].view(-1, size)
        logits[rows] -= torch.linalg.solve(
            inverse[rows[:, :, None], rows[:, None]].double(), coefficients[rows]
        )
    return {"coefficients": coefficients, LEAVE_OUT_LOGITS: logits.float()}


def _solve_approximately(
    head: KernelHead,
    support_kernel: Tensor,
    inputs: Tensor,
    support: Tensor,
    weights: Tensor,
    targets: Tensor,
) -> Tensor:
    """Subset of regressors: the loss covers every sample, and only the support vectors have coefficients."""
    system = head.penalty * support_kernel
    system.diagonal().add_(1e-4)  # Identical images make the kernel matrix singular.
    right_side = targets.new_zeros(len(support), targets.shape[1])
    for rows in torch.arange(len(inputs)).split(_CHUNK_SIZE):
        (kernel,) = _compute_kernels({"": head}, inputs[rows], support).values()
        weighted = kernel.T * weights[rows]
        system += weighted @ kernel
        right_side += weighted @ targets[rows]
    return _solve_exactly(system, right_side, units=None)["coefficients"]


def _select_support(labels: Tensor) -> Tensor:
    """Return indices that take samples from each class in turn, so that rare classes are represented."""
    order = labels.argsort(stable=True)
    ranks_in_class = torch.arange(len(labels)) - torch.searchsorted(labels[order], labels[order])
    return order[ranks_in_class.argsort(stable=True)[:APPROXIMATE_SUPPORT_COUNT]]
