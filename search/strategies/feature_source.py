"""The frozen candidate whose features serve the covariate members and the linear probe."""

from collections.abc import Iterable

from tasks.backbones.names import STATISTICS_BACKBONE
from tasks.plugins import compute_code_digest
from tasks.recipe import BACKBONE_FIELDS, Candidate, Recipe


def derive_frozen_candidate(candidates: Iterable[Candidate], **changes: object) -> Candidate:
    """Return the most general frozen one of `candidates`, with `changes` to its recipe.

    If all are fine-tuned, it is the pretrained network of one. No label influences the choice.
    """

    def get_preference(candidate: Candidate) -> tuple[bool | int | str, ...]:
        recipe = candidate.recipe
        return (
            not recipe.covariates,
            recipe.frozen,
            candidate.backbone != STATISTICS_BACKBONE,
            "probe" in recipe.heads,
            (recipe.orientation, recipe.zoom) == (0, 1),
            recipe.input_size,
            candidate.name,
        )

    source = max(candidates, key=get_preference)
    fields = dict(source.recipe)
    if not source.recipe.frozen:
        fields = {name: fields[name] for name in ("fit", *BACKBONE_FIELDS)}
        fields |= {"frozen": True, "turns": 1, "heads": ("ridge",)}
    recipe = Recipe.model_validate(fields | changes)
    code = compute_code_digest(source.colorization, source.backbone, recipe.heads)
    return source.model_copy(update={"recipe": recipe, "code": code})
