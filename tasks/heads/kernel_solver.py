"""Weighted kernel ridge regression for several folds at once, in memory that barely grows with the data.

Every fit minimizes the same objective: the squared error over all of its training samples plus the penalty,
with a coefficient for each support vector ("subset of regressors"). Up to `MAX_SUPPORT_COUNT` samples, each
is a support vector, and the normal equations reduce to those of exact kernel ridge regression. One more
sample therefore only adds a term to the loss.

A fold's head has no support vector in its held-out fold, where it would be more accurate than on new data.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from tasks.heads.base import CHUNK_SIZE, FLOPS_PER_SECOND, NO_FOLD, Fit, FitProblem

MAX_SUPPORT_COUNT = 3072
_CACHE_BYTES = 3 * 2**27  # For the products of samples and support vectors, which every head reads twice.
_STRIP_SIZE = 256  # Rows of a symmetric matrix that are computed at once.
_FLOAT32_ROUNDING = 2**-24


class Solution(NamedTuple):
    coefficients: Tensor  # float64 (support vectors of the fit, classes)
    logits: Tensor | None  # As in `FitResult`.


class KernelSolver:
    def __init__(
        self, problem: FitProblem, features: Tensor, standardize: Callable[[Tensor], Tensor]
    ) -> None:
        """Compute the support vectors and their products. `standardize` maps rows of `features` to inputs."""
        self._problem = problem
        self._features = features
        self._standardize = standardize
        support_rows = _select_support(problem.labels, problem.folds)
        self._support_folds = problem.folds[support_rows]
        # Rounded before the fit, so that the stored half-precision values are the ones that were fitted.
        self._support = standardize(features[support_rows]).half().float()
        self._support_squares = compute_squares(self._support)
        products = torch.zeros(len(support_rows), len(support_rows))
        problem.map_items(
            lambda start: _add_strip(products, self._support, start), range(0, len(products), _STRIP_SIZE)
        )
        self._support_products = _fill_upper_triangle(products).div_(self._support.shape[1])
        # One allocation, because the allocator does not return many small ones to the system.
        cached_count = 0 if len(products) == len(features) else _CACHE_BYTES // (4 * len(products))
        self._cached_products = torch.empty(min(cached_count, len(features)), len(products))
        self._squares = torch.full((len(features),), torch.nan)  # NaN until a row's first use.

    def get_support(self, fit: Fit) -> Tensor:
        """Return the float16 support vectors that the coefficients of `fit` belong to."""
        return self._support.half()[self._support_folds != fit.fold]

    def solve(self, gamma: float, penalty: float) -> list[Solution]:
        """Return the solution of each fit. The kernel is `compute_kernel` plus 1, for an intercept."""
        kernel = compute_kernel(gamma, self._support_products, self._support_squares, self._support_squares)
        if len(kernel) < len(self._features):
            return self._solve_normal_equations(gamma, penalty, kernel)
        return self._problem.map_items(lambda fit: self._solve_dual(penalty, kernel, fit), self._problem.fits)

    def _solve_dual(self, penalty: float, kernel: Tensor, fit: Fit) -> Solution:
        problem = self._problem
        is_training = problem.folds != fit.fold
        rows = is_training.nonzero()[:, 0]
        labels = problem.labels[rows]
        targets = one_hot(labels, len(fit.class_weights)).float()
        system = kernel[rows].index_select(1, rows).add_(1)
        system.diagonal().add_(penalty / fit.class_weights[labels])
        factor = _factorize(system, _FLOAT32_ROUNDING * len(system))
        coefficients = torch.cholesky_solve(targets, factor).double()
        logits = None
        if fit.fold != NO_FOLD:
            logits = ((kernel[~is_training].index_select(1, rows).double() + 1) @ coefficients).float()
        elif problem.units is not None:
            logits = targets - _compute_leave_out_residuals(factor, coefficients, problem.units)
        return Solution(coefficients, logits)

    def _solve_normal_equations(self, gamma: float, penalty: float, kernel: Tensor) -> list[Solution]:
        """Sum each fold's terms once, and solve each fit from those of its training folds.

        The sums use the class weights of all samples, because those of each fit would repeat them. Like a
        stratified split, a fit thus depends on the class counts of its held-out fold, but on no single label.
        """
        problem = self._problem
        # A linear kernel has one dimension for each feature, which fewer support vectors span.
        width = len(kernel) if gamma else min(len(kernel), 3 * self._support.shape[1] + 3)
        # The columns are centred, because float32 sums of their common part would round off the rest.
        center = kernel[:, :width].mean(0)
        offset = center.double() + 1
        fold_ids = problem.folds.unique().tolist()
        fold_moments = problem.map_items(lambda fold: self._sum_moments(gamma, center, fold), fold_ids)

        def solve_fit(fit: Fit) -> Solution:
            moments = torch.zeros(fold_moments[0].shape, dtype=torch.float64)
            for fold, fold_moment in zip(fold_ids, fold_moments, strict=True):
                if fold != fit.fold:
                    moments += fold_moment
            is_used = self._support_folds != fit.fold
            columns = is_used[:width].nonzero()[:, 0]
            system = moments[columns].index_select(1, columns)
            jitter = _FLOAT32_ROUNDING * width**0.5 * (float(system.diagonal().mean()) + 1)
            system.add_(kernel[columns].index_select(1, columns), alpha=penalty).add_(penalty)
            shift = offset[columns]
            cross_term = moments[width, columns] + moments[width, width] / 2 * shift
            system.addr_(cross_term, shift).addr_(shift, cross_term).diagonal().add_(jitter)
            right_side = moments[width + 1 :, columns].T + shift[:, None] * moments[width + 1 :, width]
            del moments
            coefficients = right_side.new_zeros(len(kernel), right_side.shape[1])
            coefficients[columns] = torch.cholesky_solve(right_side, _factorize(system, jitter))
            logits = None
            if fit.fold != NO_FOLD:
                chunks = [
                    self._compute_chunk_kernel(gamma, rows, width).double().add_(1) @ coefficients[:width]
                    for rows in self._split_fold(fit.fold)
                ]
                logits = torch.cat(chunks).float()
            return Solution(coefficients[is_used], logits)

        return problem.map_items(solve_fit, problem.fits)

    def _sum_moments(self, gamma: float, center: Tensor, fold: int) -> Tensor:
        """Return the lower triangle of ZᵀWZ over `fold`, for Z = [kernel − `center`, 1, one-hot labels]."""
        class_weights = self._problem.class_weights
        size = len(center) + 1 + len(class_weights)
        moments = torch.zeros(size, size)
        for rows in self._split_fold(fold):
            labels = self._problem.labels[rows]
            centered = self._compute_chunk_kernel(gamma, rows, len(center)) - center
            design = torch.cat(
                [centered, torch.ones(len(rows), 1), one_hot(labels, len(class_weights)).float()], 1
            )
            design *= class_weights[labels, None].sqrt()
            for start in range(0, size, _STRIP_SIZE):
                _add_strip(moments, design.T, start)
        return moments

    def _split_fold(self, fold: int) -> tuple[Tensor, ...]:
        return torch.split((self._problem.folds == fold).nonzero()[:, 0], CHUNK_SIZE)

    def _compute_chunk_kernel(self, gamma: float, rows: Tensor, width: int) -> Tensor:
        """Return the kernel of a chunk from `_split_fold` and the first `width` support vectors."""
        self._problem.heartbeat.record()
        cached_rows = rows[rows < len(self._cached_products)]
        skipped_count = 0 if self._squares[rows].isnan().any() else len(cached_rows)
        inputs = self._standardize(self._features[rows[skipped_count:]])
        products = (inputs @ self._support.T).div_(inputs.shape[1])
        if skipped_count:
            products = torch.cat([self._cached_products[cached_rows], products])
        else:
            self._cached_products[cached_rows] = products[: len(cached_rows)]
            self._squares[rows] = compute_squares(inputs)
        squares = self._squares[rows]
        return compute_kernel(gamma, products[:, :width], squares, self._support_squares[:width])


def compute_squares(inputs: Tensor) -> Tensor:
    """Return the mean square of each row."""
    norms: Tensor = torch.linalg.vector_norm(inputs, dim=1)
    return norms.square() / inputs.shape[1]


def compute_kernel(gamma: float, products: Tensor, row_squares: Tensor, column_squares: Tensor) -> Tensor:
    """Return the RBF kernel from mean products and mean squares, or `products` itself if `gamma` is 0."""
    if not gamma:
        return products
    return (row_squares[:, None] + column_squares).sub_(products, alpha=2).mul_(-gamma).exp_()


def estimate_solver_seconds(
    head_count: int, sample_count: int, feature_count: float, fold_count: int
) -> float:
    """Return the duration of a solver with `head_count` heads, for each fold and for all samples."""
    support_count = min(sample_count, MAX_SUPPORT_COUNT)
    factorization_flops = support_count**3 / 3 * (1 + fold_count * (1 - 1 / fold_count) ** 3)
    shared_flops = 1.2 * support_count**2 * feature_count
    if sample_count == support_count:
        head_flops = 2.2 * factorization_flops + 1.3 * support_count**3 + 400 * fold_count * support_count**2
    else:
        uncached_count = max(0, sample_count - _CACHE_BYTES // (4 * support_count))
        row_count = sample_count + (2 * head_count - 1) * uncached_count
        shared_flops += 2 * row_count * support_count * feature_count
        head_flops = 5 * factorization_flops + (1.3 * sample_count + 1500 * fold_count) * support_count**2
    return (shared_flops + head_count * head_flops) / FLOPS_PER_SECOND


def _add_strip(products: Tensor, vectors: Tensor, start: int) -> None:
    """Add one strip of the lower triangle of `vectors @ vectors.T`, which halves the work of the whole."""
    stop = start + _STRIP_SIZE
    products[start:stop, :stop].addmm_(vectors[start:stop], vectors[:stop].T)


def _fill_upper_triangle(matrix: Tensor) -> Tensor:
    return matrix.tril_().add_(matrix.tril(-1).T)


def _factorize(system: Tensor, jitter: float) -> Tensor:
    """Return the Cholesky factor of the lower triangle of `system`.

    If rounding has made it indefinite, growing multiples of `jitter` are added to its diagonal, in place.
    """
    while True:
        factor: Tensor
        factor, error_code = torch.linalg.cholesky_ex(system)
        if not error_code:
            return factor
        if not system.isfinite().all():
            raise FloatingPointError("a kernel head got features that are NaN or too large for float32")
        system.diagonal().add_(jitter)
        jitter *= 4


def _compute_leave_out_residuals(factor: Tensor, coefficients: Tensor, units: Tensor) -> Tensor:
    """Return each sample's residuals in a fit without its unit u: inverse[u, u]⁻¹ · coefficients[u]."""
    inverse = torch.cholesky_inverse(factor)
    residuals = torch.empty_like(coefficients)
    order = units.argsort(stable=True)
    unit_sizes = units.bincount()[units[order]]
    for size in unit_sizes.unique().tolist():
        rows = order[unit_sizes == size].view(-1, size)
        residuals[rows] = torch.linalg.solve(
            inverse[rows[:, :, None], rows[:, None]].double(), coefficients[rows]
        )
    return residuals.float()


def _select_support(labels: Tensor, folds: Tensor) -> Tensor:
    """Return the rows of the support vectors: all rows in order, or the same fraction of each fold.

    A fold takes random samples from each of its classes in turn, so that rare classes are represented.
    """
    if len(labels) <= MAX_SUPPORT_COUNT:
        return torch.arange(len(labels))
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    priorities = torch.empty(len(labels))
    for fold in folds.unique():
        rows = shuffled[folds[shuffled] == fold]
        rows = rows[labels[rows].argsort(stable=True)]
        ranks_in_class = torch.arange(len(rows)) - torch.searchsorted(labels[rows], labels[rows])
        priorities[rows[ranks_in_class.argsort(stable=True)]] = torch.arange(len(rows)) / len(rows)
    return priorities.argsort(stable=True)[:MAX_SUPPORT_COUNT]
