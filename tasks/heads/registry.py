"""The table of heads, and fitting and applying them by name."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tasks.heads.base import (
    NO_FOLD,
    Fit,
    FitProblem,
    FitResult,
    HeadFamily,
    HeadParameters,
    ParameterGroups,
    flatten_features,
)
from tasks.heads.closed_form import CLOSED_FORMS, ClosedFormHeads
from tasks.heads.kernel import KERNEL_HEADS, KernelHeads
from tasks.heads.trees import ExtraTrees
from tasks.models.network import Network
from tasks.recipe import COVARIATE_HEADS
from tasks.runtime.errors import InputError


class LinearHead(HeadFamily):
    """The layer that is trained with the network, averaged over orientations and views."""

    def fit(self, names: Sequence[str], problem: FitProblem) -> list[FitResult]:
        return [FitResult({}, {}) for _ in problem.fits]

    def predict(self, name: str, network: Network, parameters: ParameterGroups, features: Tensor) -> Tensor:
        orientations = torch.arange(features.shape[1], device=features.device)[:, None].expand(
            features.shape[:3]
        )
        log_probs = network.compute_logits(features.flatten(0, 2), orientations.flatten()).log_softmax(1)
        pass_count = features.shape[1] * features.shape[2]
        return log_probs.view(-1, pass_count, network.class_count).logsumexp(1).cpu() - math.log(pass_count)

    def list_parameter_groups(self, name: str) -> list[str]:
        return []


@dataclass(eq=False)
class CustomHead(HeadFamily):
    """The functions of `tasks.plugins.register_head`. They get copies, which they may overwrite."""

    fit_parameters: Callable[[Tensor, Tensor, Tensor], HeadParameters]
    compute_logits: Callable[[HeadParameters, Tensor], Tensor]

    def fit(self, names: Sequence[str], problem: FitProblem) -> list[FitResult]:
        def fit_once(fit: Fit) -> FitResult:
            features, labels = problem.select_training_data(fit)
            fitted = self.fit_parameters(
                flatten_features(features).clone(), labels.clone(), fit.class_weights.clone()
            )
            parameters = {key: torch.as_tensor(value).detach() for key, value in fitted.items()}
            return FitResult(dict.fromkeys(names, parameters), {})

        return problem.map_items(fit_once, problem.fits)

    def predict(self, name: str, network: Network, parameters: ParameterGroups, features: Tensor) -> Tensor:
        return self.compute_logits(parameters[name], flatten_features(features.cpu()).clone()).float()


HEADS: dict[str, HeadFamily] = {
    "linear": LinearHead(),
    **dict.fromkeys([*CLOSED_FORMS, "vote"], ClosedFormHeads()),
    "extra_trees": ExtraTrees(),
    **dict.fromkeys([*KERNEL_HEADS, *COVARIATE_HEADS], KernelHeads()),
}
BUILTIN_HEADS = tuple(HEADS)


def list_head_names() -> list[str]:
    """Return the heads that a recipe may name."""
    return [head for head in HEADS if head not in COVARIATE_HEADS]


def check_heads(heads: Iterable[str]) -> None:
    if unknown := [head for head in heads if head not in HEADS]:
        raise InputError(f"Unknown head {unknown[0]!r} in heads. Choose from {', '.join(list_head_names())}.")


def list_parameter_groups(heads: Iterable[str]) -> set[str]:
    """Return the groups of parameters that a weights file must hold for `heads`."""
    return {group for head in heads for group in HEADS[head].list_parameter_groups(head)}


def _group_by_family(heads: Iterable[str]) -> dict[HeadFamily, list[str]]:
    names_by_family = defaultdict(list)
    for head in heads:
        names_by_family[HEADS[head]].append(head)
    return names_by_family


def solve_problem(heads: Iterable[str], problem: FitProblem) -> list[FitResult]:
    """Return the result of all `heads` for each of `problem.fits`."""
    results = [FitResult({}, {}) for _ in problem.fits]
    for family, names in _group_by_family(heads).items():
        for result, family_result in zip(results, family.fit(names, problem), strict=True):
            result.parameters.update(family_result.parameters)
            result.logits.update(family_result.logits)
    return results


def fit_heads(
    network: Network, features: Tensor, labels: Tensor, class_weights: Tensor, seed: int
) -> ParameterGroups:
    """Return the parameters of the recipe's heads. features: (samples, orientations, views, features)."""
    fits = [Fit(NO_FOLD, class_weights, seed)]
    problem = FitProblem(
        features, network.feature_blocks, labels, class_weights, torch.zeros_like(labels), fits
    )
    return solve_problem(network.recipe.heads, problem)[0].parameters


@torch.no_grad()
def compute_head_logits(head: str, network: Network, parameters: ParameterGroups, features: Tensor) -> Tensor:
    """Return logits (samples, classes) for `features` (samples, orientations, views, features)."""
    return HEADS[head].predict(head, network, parameters, features)


def estimate_fit_seconds(
    heads: Iterable[str], sample_count: int, feature_count: int, fold_count: int
) -> float:
    """Return the duration of all fits of a frozen candidate with `refit`, on one AVX2 core."""
    return sum(
        family.estimate_seconds(names, sample_count, feature_count, fold_count)
        for family, names in _group_by_family(heads).items()
    )
