"""The candidates of a settings file with the table [reproduce]."""

from pathlib import Path

from ensemble.artifacts.paths import REPRODUCTION_FILE
from ensemble.artifacts.reproduction import Reproduction
from search.config.settings import Settings
from search.storage.backbone_store import BackboneStore
from tasks.colorizations.builtin import check_colorization
from tasks.data.covariates import fit_covariates, gather_columns
from tasks.data.dataset import Dataset
from tasks.plugins import check_registered
from tasks.recipe import Candidate
from tasks.runtime.errors import InputError


def list_reproduced_candidates(
    reproduction: Reproduction, settings: Settings, dataset: Dataset, backbone_store: BackboneStore
) -> list[Candidate]:
    """Return the candidates, or raise `InputError` if their plug-in code or pretrained weights differ."""
    candidates = reproduction.candidates
    for candidate in candidates:
        check_registered(candidate, Path(REPRODUCTION_FILE))
        check_colorization(candidate.colorization, dataset.encoding.channels)
    backbones = tuple(dict.fromkeys(candidate.backbone for candidate in candidates))
    backbone_store.load_weights(backbones, settings.weights)
    for candidate in candidates:
        key = candidate.weights_key
        expected = candidate.weights or reproduction.pretrained.get(key)
        actual = backbone_store.weights_digests.get(candidate.backbone, backbone_store.versions.get(key))
        if expected and actual != expected:
            raise InputError(
                f"[reproduce] pins the weights of {candidate.backbone} to the digest {expected}, but those "
                f"found have {actual}. Restore the earlier run's weights: the same --weights file, or the "
                "same version in the download cache."
            )
    if not any(candidate.recipe.covariates for candidate in candidates):
        return list(candidates)
    # On the same cells, this is the stored encoding. Edited cells rename the candidate.
    covariates = fit_covariates(settings.covariates, gather_columns(dataset.samples), dataset.groups)
    return [
        candidate.model_copy(
            update={"recipe": candidate.recipe.model_copy(update={"covariates": covariates})}
        )
        if candidate.recipe.covariates
        else candidate
        for candidate in candidates
    ]
