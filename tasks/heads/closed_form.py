"""Least-squares heads, which are fitted once for each orientation.

`elm`, `rvfl`, `snn` and `vote` are those of ROENet (Zhu, Wang and Zhang, 2022).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from tasks.heads.base import (
    FLOPS_PER_SECOND,
    Fit,
    FitProblem,
    FitResult,
    HeadFamily,
    HeadParameters,
    ParameterGroups,
)
from tasks.models.network import Network

HIDDEN_UNIT_COUNT = 400
VOTING_HEADS = ("elm", "rvfl", "snn")


def solve_least_squares(design: Tensor, targets: Tensor) -> Tensor:
    """Return the pseudo-inverse solution, by SVD because the normal equations square the condition number."""
    solution: Tensor = torch.linalg.lstsq(design, targets, driver="gelsd").solution
    return solution


def ridge(design: Tensor, targets: Tensor) -> Tensor:
    """Return the ridge regression weights for the penalty with the lowest leave-one-out error on `design`."""
    is_tall = design.shape[0] >= design.shape[1]
    eigenvalues, eigenvectors = torch.linalg.eigh(design.T @ design if is_tall else design @ design.T)
    rank_mask = eigenvalues > 1e-10 * eigenvalues[-1]
    eigenvalues = eigenvalues[rank_mask]
    eigenvectors = eigenvectors[:, rank_mask]
    left_vectors = design @ eigenvectors / eigenvalues.sqrt() if is_tall else eigenvectors
    projected = left_vectors.T @ targets
    leverages = left_vectors.square()

    def compute_leave_one_out_error(penalty: float) -> float:
        shrinkage = eigenvalues / (eigenvalues + penalty)
        residuals = targets - left_vectors @ (shrinkage[:, None] * projected)
        return float((residuals / (1 - leverages @ shrinkage)[:, None]).square().sum())

    penalty = min((len(design) * 10 ** (step / 3) for step in range(-12, 7)), key=compute_leave_one_out_error)
    solution: Tensor = design.T @ (left_vectors @ (projected / (eigenvalues + penalty)[:, None]))
    return solution


@dataclass(frozen=True)
class ClosedForm:
    """The columns of a head's design matrix, and the solver for its output weights."""

    hidden: int = 0  # The number of random sigmoid units.
    direct: bool = False  # Whether the standardized features are columns too.
    bias: float = 0  # The value of the constant column; 0 omits it.
    solve: Callable[[Tensor, Tensor], Tensor] = solve_least_squares

    def build_design_matrix(self, parameters: HeadParameters, features: Tensor) -> Tensor:
        """Return the float64 design matrix (orientations, samples, columns).

        features: (samples, orientations, views, features).
        """
        inputs = (features.mean(2).transpose(0, 1).double() - parameters["mean"]) / parameters["scale"]
        columns = [inputs] if self.direct else []
        if self.hidden:
            columns.append(torch.sigmoid(inputs @ parameters["hidden_weight"] + parameters["hidden_bias"]))
        if self.bias:
            columns.append(torch.full_like(inputs[..., :1], self.bias))
        return torch.cat(columns, 2)


CLOSED_FORMS = {
    "elm": ClosedForm(hidden=HIDDEN_UNIT_COUNT),
    "rvfl": ClosedForm(hidden=HIDDEN_UNIT_COUNT, direct=True),
    "snn": ClosedForm(hidden=HIDDEN_UNIT_COUNT, bias=1),
    # A large constant needs only a small weight, so the intercept is almost unpenalized.
    "ridge": ClosedForm(direct=True, bias=100, solve=ridge),
}


class ClosedFormHeads(HeadFamily):
    def fit(self, names: Sequence[str], problem: FitProblem) -> list[FitResult]:
        forms = self._list_forms(names)

        def fit_once(fit: Fit) -> FitResult:
            features, labels = problem.select_training_data(fit)
            generator = torch.Generator().manual_seed(fit.seed)
            return FitResult(
                {form: fit_head(form, features, labels, fit.class_weights, generator) for form in forms}, {}
            )

        return problem.map_items(fit_once, problem.fits)

    def predict(self, name: str, network: Network, parameters: ParameterGroups, features: Tensor) -> Tensor:
        if name == "vote":
            return count_head_votes(
                torch.stack([self.predict(voter, network, parameters, features) for voter in VOTING_HEADS])
            )
        design = CLOSED_FORMS[name].build_design_matrix(parameters[name], features.cpu())
        return (design @ parameters[name]["output"]).mean(0).float()

    def list_parameter_groups(self, name: str) -> list[str]:
        return list(VOTING_HEADS) if name == "vote" else [name]

    def estimate_seconds(
        self, names: Sequence[str], sample_count: int, feature_count: int, fold_count: int
    ) -> float:
        flops = 0
        for name in self._list_forms(names):
            form = CLOSED_FORMS[name]
            rank, length = sorted([sample_count, form.hidden + (feature_count if form.direct else 0)])
            flops += fold_count * rank**2 * (8 * length + 20 * rank)  # Products and a float64 decomposition.
        return flops / FLOPS_PER_SECOND

    def _list_forms(self, names: Sequence[str]) -> list[str]:
        required = {form for name in names for form in self.list_parameter_groups(name)}
        return [form for form in CLOSED_FORMS if form in required]


def fit_head(
    name: str,
    features: Tensor,
    labels: Tensor,
    class_weights: Tensor,
    generator: torch.Generator | None = None,
) -> HeadParameters:
    """Fit the closed-form head `name` and return its parameters.

    features: (samples, orientations, views, features). Hidden weights are sampled from `generator`.
    """
    form = CLOSED_FORMS[name]
    feature_count = features.shape[-1]
    inputs = features.mean(2).flatten(0, 1).double()
    std = inputs.std(0, correction=0)
    parameters = {
        "mean": inputs.mean(0),
        # The lower bound stops a feature that is almost always zero from scaling to huge values.
        "scale": std + 0.1 * std.mean() + 1e-12,
        "hidden_weight": torch.randn(feature_count, form.hidden, dtype=torch.float64, generator=generator)
        / math.sqrt(feature_count),
        "hidden_bias": torch.randn(form.hidden, dtype=torch.float64, generator=generator),
    }
    sqrt_weights = class_weights.double()[labels, None].sqrt()
    targets = one_hot(labels, len(class_weights)) * sqrt_weights
    outputs = [
        form.solve(design * sqrt_weights, targets)
        for design in form.build_design_matrix(parameters, features)
    ]
    return parameters | {"output": torch.stack(outputs)}


def count_head_votes(outputs: Tensor) -> Tensor:
    """Return the votes per class for `outputs` (voters, samples, classes). Summed outputs break ties."""
    return one_hot(outputs.argmax(2), outputs.shape[2]).sum(0) + outputs.sum(0).softmax(1) / 2
