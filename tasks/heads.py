"""Heads, which map a trial's features to logits.

`linear` is trained with the network. The others are fitted in closed form on the training folds, once
for each orientation. `elm`, `rvfl`, `snn` and `vote` are those of ROENet (Zhu, Wang and Zhang, 2022).
The kernel heads are in `tasks.kernel_heads`.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from tasks.kernel_heads import (
    KERNEL_HEADS,
    HeadParameters,
    compute_kernel_logits,
    fit_kernel_heads,
    flatten_features,
)
from tasks.models.network import Network
from tasks.runtime.errors import InputError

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
BUILTIN_CLOSED_FORMS = tuple(CLOSED_FORMS)


@dataclass(frozen=True)
class CustomHead:
    """The functions of `tasks.plugins.register_head`."""

    fit: Callable[[Tensor, Tensor, Tensor], HeadParameters]
    predict: Callable[[HeadParameters, Tensor], Tensor]


CUSTOM_HEADS: dict[str, CustomHead] = {}


def list_head_names() -> list[str]:
    return ["linear", *CLOSED_FORMS, "vote", *KERNEL_HEADS, *CUSTOM_HEADS]


def check_heads(heads: Iterable[str]) -> None:
    if unknown := [head for head in heads if head not in list_head_names()]:
        raise InputError(f"Unknown head {unknown[0]!r} in heads. Choose from {', '.join(list_head_names())}.")


def list_closed_forms(heads: Iterable[str]) -> list[str]:
    """Return the names of the closed-form heads that must be fitted to evaluate `heads`."""
    required = {form for head in heads for form in (VOTING_HEADS if head == "vote" else [head])}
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


def fit_heads(
    network: Network,
    features: Tensor,
    labels: Tensor,
    class_weights: Tensor,
    seed: int,
    units: Tensor | None = None,
) -> dict[str, HeadParameters]:
    """Return the parameters of every closed-form head in the recipe. `units` is for `fit_kernel_heads`."""
    heads = network.recipe.heads
    generator = torch.Generator().manual_seed(seed)
    parameters = {
        form: fit_head(form, features, labels, class_weights, generator) for form in list_closed_forms(heads)
    }
    for name in CUSTOM_HEADS.keys() & heads:
        fitted = CUSTOM_HEADS[name].fit(
            flatten_features(features).clone(), labels.clone(), class_weights.clone()
        )
        parameters[name] = {key: torch.as_tensor(value).detach() for key, value in fitted.items()}
    return parameters | fit_kernel_heads(
        heads, features, network.feature_blocks, labels, class_weights, units
    )


@torch.no_grad()
def compute_head_logits(
    head: str, network: Network, head_parameters: dict[str, HeadParameters], features: Tensor
) -> Tensor:
    """Return logits (samples, classes), averaged over orientations and views.

    features: (samples, orientations, views, features).
    """
    if head == "linear":
        orientations = torch.arange(features.shape[1], device=features.device)[:, None].expand(
            features.shape[:3]
        )
        log_probs = network.compute_logits(features.flatten(0, 2), orientations.flatten()).log_softmax(1)
        pass_count = features.shape[1] * features.shape[2]
        return log_probs.view(-1, pass_count, network.class_count).logsumexp(1).cpu() - math.log(pass_count)
    if head in KERNEL_HEADS:
        return compute_kernel_logits(head, head_parameters, features.cpu())
    if head in CUSTOM_HEADS:
        return (
            CUSTOM_HEADS[head]
            .predict(head_parameters[head], flatten_features(features.cpu()).clone())
            .float()
        )
    if head == "vote":
        return count_head_votes(
            torch.stack(
                [compute_head_logits(voter, network, head_parameters, features) for voter in VOTING_HEADS]
            )
        )
    design = CLOSED_FORMS[head].build_design_matrix(head_parameters[head], features.cpu())
    return (design @ head_parameters[head]["output"]).mean(0).float()


def count_head_votes(outputs: Tensor) -> Tensor:
    """Return the votes per class for `outputs` (voters, samples, classes). Summed outputs break ties."""
    return one_hot(outputs.argmax(2), outputs.shape[2]).sum(0) + outputs.sum(0).softmax(1) / 2


def estimate_fit_seconds(
    heads: Iterable[str], sample_count: int, feature_count: int, fold_count: int
) -> float:
    """Return the duration of all fits of a frozen candidate with `refit`, on one AVX2 core."""
    support_count = min(sample_count, 2048)
    head_count = len(list(heads))
    flops = 2 * sample_count * support_count * (feature_count + head_count * support_count)
    return (flops + head_count * (fold_count + 1) * support_count**3) / 5e10
