"""The sentences of the methods paragraph that state each member's input, weights, training and head."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ensemble.artifacts.schema import Ensemble, get_candidate_name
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
    "kernel_covariates": "RBF kernel ridge regression on the covariates alone",
    "kernel_joint": "RBF kernel ridge regression together with the covariates",
    "extra_trees": "extremely randomized trees",
}
_OPTIMIZERS = {"adamw": "AdamW", "sgd": "SGD with momentum"}
# Any other field of a recipe is listed by name where it differs from its default.
_DESCRIBED_FIELDS = {
    "size", "fit", "resolution", "orientation", "zoom", "drop_stages", "pooling", "frozen", "refit", "heads",
    "epochs", "batch", "optimizer", "schedule", "rate", "head_rate", "weight_decay", "balance", "turns",
    "mirror", "stretch", "wobble", "shift", "covariates", "adapter_rank",
}  # fmt: skip


class CandidateMethods(NamedTuple):
    text: str
    is_refitted: bool
    is_frozen: bool


def read_selected_candidates(directory: Path, ensemble: Ensemble, folds: tuple[int, ...]) -> list[Candidate]:
    """Return the selected candidates whose weights are in the run directory."""
    candidates = []
    for name in dict.fromkeys(get_candidate_name(member.name) for member in ensemble.members):
        with suppress(InputError):
            candidates.append(read_candidate(get_trial_weights_path(directory, name, folds[0]), verify=False))
    return candidates


def describe_members(directory: Path, ensemble: Ensemble, folds: tuple[int, ...]) -> list[CandidateMethods]:
    weights = {member.name: member.weight for member in ensemble.members}
    return [
        CandidateMethods(
            describe_candidate(candidate, weights), candidate.recipe.refit, candidate.recipe.frozen
        )
        for candidate in read_selected_candidates(directory, ensemble, folds)
    ]


def describe_candidate(candidate: Candidate, member_weights: dict[str, float]) -> str:
    """Return whole sentences on `candidate`, and on those of its members that have a weight."""
    recipe = candidate.recipe
    heads = [
        f"{_HEAD_DESCRIPTIONS.get(head, f'the head “{head}”')} (weight {member_weights[name]:.2f})"
        for head, name in candidate.members.items()
        if name in member_weights
    ]
    sentences = [f"{_describe_network(candidate)} {_describe_input(candidate)}."]
    if not recipe.frozen:
        sentences.append(_describe_training(recipe))
    if recipe.orientation_count > 1 and recipe.test_poses:
        sentences.append(f"Each prediction used {recipe.orientation_count} orientations.")
    if others := recipe.model_dump(exclude=_DESCRIBED_FIELDS, exclude_defaults=True):
        sentences.append(f"It used {_join_phrases(f'{name} = {value}' for name, value in others.items())}.")
    pooling = {"depths": ", pooled at four depths,", "mean_max": ", pooled by mean and maximum,"}
    balance = (
        f", with classes weighted by their size to the power −{recipe.balance:g}" if recipe.balance else ""
    )
    sentences.append(
        f"The features{pooling.get(recipe.pooling, '')} were classified by {_join_phrases(heads)}{balance}."
    )
    if recipe.covariates:
        sentences.append(
            f"The covariates were {_join_phrases(covariate.name for covariate in recipe.covariates)}; "
            "numbers were standardized and mean-imputed, and categories were one-hot encoded."
        )
    return " ".join(sentences)


def _describe_network(candidate: Candidate) -> str:
    recipe = candidate.recipe
    if candidate.backbone == STATISTICS_BACKBONE:
        return "Band statistics were computed from"
    weights = f"the weights file {candidate.weights}" if candidate.weights else "its pretrained weights"
    stages = (
        f" and without its last {format_count(recipe.drop_stages, 'stage')}" if recipe.drop_stages else ""
    )
    kind = "frozen network" if recipe.frozen else "network"
    return f"The {kind} {get_timm_name(candidate.backbone)}, with {weights}{stages}, received"


def _describe_input(candidate: Candidate) -> str:
    recipe = candidate.recipe
    resizing = "resized and padded" if recipe.fit == "pad" else "resized without padding"
    steps = {
        f"{resizing} to {recipe.size} × {recipe.size} px": True,
        f"rotated by {90 * (recipe.orientation % 4)}°": recipe.orientation % 4,
        "mirrored": recipe.orientation >= 4,
        f"magnified {recipe.zoom:g}× about its centre": recipe.zoom > 1,
        f"resampled to {recipe.input_size} px": recipe.input_size != recipe.size,
    }
    return f"the colorization “{candidate.colorization}”, {_join_phrases(filter(steps.get, steps))}"


def _describe_training(recipe: Recipe) -> str:
    schedule = (
        "a constant learning rate of"
        if recipe.schedule == "constant"
        else "a one-cycle learning rate that peaked at"
    )
    default_rate = "0.0007" if recipe.adapter_rank else "0.001 (5e-05 without batch normalization)"
    rate = f"{recipe.rate:.2g}" if recipe.rate else default_rate
    subject = (
        f"Its adapters of rank {recipe.adapter_rank} were trained"
        if recipe.adapter_rank
        else "It was fine-tuned"
    )
    augmentations = {
        "quarter turns" if recipe.turns == 4 else "half turns": recipe.turns > 1,
        "mirroring": recipe.mirror,
        f"rotations up to {recipe.wobble:g}°": recipe.wobble,
        f"shifts up to {recipe.shift:.0%}": recipe.shift,
        f"stretching up to {recipe.stretch:g}×": recipe.stretch > 1,
    }
    augmentation = _join_phrases(filter(augmentations.get, augmentations))
    augmented = f"augmented by {augmentation}" if augmentation else "not augmented"
    return (
        f"{subject} for {format_count(recipe.epochs, 'epoch')} by {_OPTIMIZERS[recipe.optimizer]}, "
        f"with batches of {recipe.batch}, a weight decay of {recipe.weight_decay:g} and {schedule} {rate}; "
        f"the rate of the new layers was {recipe.head_rate:.2g}. "
        f"Training images were {augmented}."
    )


def _join_phrases(phrases: Iterable[str]) -> str:
    """Return a list in the form "a, b and c"."""
    *others, last = list(phrases) or [""]
    return f"{', '.join(others)} and {last}" if others else last
