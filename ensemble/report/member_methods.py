"""The sentences of the methods paragraph that state each member's size, weights, training and head."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ensemble.artifacts.member_names import parse_member_name
from ensemble.artifacts.schema import Ensemble
from tasks.backbones.names import STATISTICS_BACKBONE, get_timm_name
from tasks.models.checkpoint import get_trial_weights_path, read_candidate
from tasks.recipe import Candidate, Recipe
from tasks.runtime.errors import InputError
from tasks.runtime.text import format_count

_HEAD_DESCRIPTIONS = {
    "linear": "its linear layer",
    "ridge": "ridge regression",
    "probe": "ridge regression on the final features",
    "kernel_linear": "ridge regression",
    "kernel_rbf": "RBF kernel ridge regression",
    "kernel_final": "RBF kernel ridge regression on the final features",
    "kernel_outlier": "RBF kernel ridge regression on the most unusual patches",
    "kernel_rank": "RBF kernel ridge regression on the ranks of the features",
    "extra_trees": "extremely randomized trees",
}


class CandidateMethods(NamedTuple):
    text: str
    is_refitted: bool


def describe_members(directory: Path, ensemble: Ensemble, folds: tuple[int, ...]) -> list[CandidateMethods]:
    """Return one sentence for each selected candidate whose weights are in the run directory."""
    heads_by_candidate = defaultdict(list)
    for member in ensemble.members:
        name, head, *_ = parse_member_name(member.name)
        heads_by_candidate[name].append(
            f"{_HEAD_DESCRIPTIONS.get(head, f'the head “{head}”')} (weight {member.weight:.2f})"
        )
    descriptions = []
    for name, heads in heads_by_candidate.items():
        with suppress(InputError):
            candidate = read_candidate(get_trial_weights_path(directory, name, folds[0]), verify=False)
            text = f"{_describe_network(candidate)}, and classified by {', '.join(heads)}."
            descriptions.append(CandidateMethods(text, candidate.recipe.refit))
    return descriptions


def _describe_network(candidate: Candidate) -> str:
    recipe = candidate.recipe
    if candidate.backbone == STATISTICS_BACKBONE:
        return f"Band statistics were computed from “{candidate.colorization}” at {recipe.input_size} px"
    weights = f"the weights file {candidate.weights}" if candidate.weights else "its pretrained weights"
    stages = f", without its last {format_count(recipe.drop_stages, 'stage')}" if recipe.drop_stages else ""
    pooling = ", pooled at four depths" if recipe.pooling == "depths" else ""
    training = "frozen" if recipe.frozen else _describe_training(recipe)
    return (
        f"The network {get_timm_name(candidate.backbone)}{stages}, with {weights}, received "
        f"“{candidate.colorization}” at {recipe.input_size} px{pooling}; it was {training}"
    )


def _describe_training(recipe: Recipe) -> str:
    rate = f"{recipe.rate:.2g}" if recipe.rate else "the default"
    augmentations = {
        f"{recipe.orientation_count} orientations": recipe.orientation_count > 1,
        f"rotations up to {recipe.wobble:g}°": recipe.wobble,
        f"shifts up to {recipe.shift:.0%}": recipe.shift,
        f"stretching up to {recipe.stretch:g}×": recipe.stretch > 1,
    }
    augmentation = ", ".join(name for name, is_used in augmentations.items() if is_used) or "none"
    return (
        f"fine-tuned for {format_count(recipe.epochs, 'epoch')} ({recipe.optimizer}, batch {recipe.batch}, "
        f"{recipe.schedule.replace('_', '-')} learning rate {rate}; augmentation: {augmentation})"
    )
