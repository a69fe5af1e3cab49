"""The pretrained weights of a run, which stay the same over all its commands."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from search.clock import Clock
from search.config.settings import ANY_BACKBONE
from tasks.backbones.hub_architecture import HUB_PREFIX, read_hub_architecture
from tasks.backbones.pretrained import (
    CUSTOM_BACKBONES,
    Weights,
    check_backbone,
    download_weights,
    read_weights,
)
from tasks.models.checkpoint import get_frozen_weights_path, read_candidate, read_checkpoint
from tasks.models.network import Network
from tasks.plugins import compute_code_digest
from tasks.recipe import Architecture, Candidate, Recipe
from tasks.runtime.errors import InputError
from tasks.runtime.messages import logger


@dataclass
class BackboneStore:
    run_path: Path | None = None
    clock: Clock = field(default_factory=Clock)  # It pauses during a download.
    versions: dict[str, str] = field(default_factory=dict)  # Digests, by `Candidate.weights_key`.
    pretrained: dict[str, Weights] = field(default_factory=dict)
    weights_digests: dict[str, str] = field(default_factory=dict)  # Of user-supplied weights files.
    _architectures: dict[str, Architecture] = field(default_factory=dict)
    _unavailable: set[str] = field(default_factory=set)

    def load_weights(self, backbones: tuple[str, ...], files: Mapping[str, Path]) -> None:
        """Load the weights of `backbones` from `files`, or else download them.

        A file without a backbone name applies to the only backbone, or to the first whose download fails.
        """
        files = dict(files)
        for backbone in backbones:
            check_backbone(backbone)
            if backbone.startswith(HUB_PREFIX):
                self._architectures[backbone] = read_hub_architecture(backbone)
        if len(backbones) == 1 and ANY_BACKBONE in files:
            files[backbones[0]] = files.pop(ANY_BACKBONE)
        if unused_names := files.keys() - {ANY_BACKBONE, *backbones}:
            raise InputError(
                f"--weights names {min(unused_names)}, but this run trains {', '.join(backbones)}. "
                "Name one of these."
            )
        for backbone in backbones:
            if backbone not in files:
                try:
                    self.pretrained[backbone] = self._load_pinned_weights(backbone)
                    continue
                except InputError:
                    if ANY_BACKBONE not in files:
                        raise
                    files[backbone] = files.pop(ANY_BACKBONE)
            self.pretrained[backbone] = read_weights(files[backbone])
            self.weights_digests[backbone] = hashlib.sha256(files[backbone].read_bytes()).hexdigest()[:12]
        if ANY_BACKBONE in files:
            raise InputError(f"--weights has no backbone name. Use --weights NAME={files[ANY_BACKBONE]}")

    def get_weights(self, candidate: Candidate) -> Weights:
        """Return the pretrained weights of `candidate`, which may be from an earlier command."""
        if candidate.weights != self.weights_digests.get(candidate.backbone, ""):
            if (stored := self._read_stored_weights(candidate)) is None:
                raise InputError(f"{candidate.name} needs the --weights that it was first trained with.")
            return stored
        if candidate.backbone not in self.pretrained:
            self.load_weights((candidate.backbone,), {})
        return self.pretrained[candidate.backbone]

    def _read_stored_weights(self, candidate: Candidate) -> Weights | None:
        if self.run_path:
            with suppress(InputError):
                read_candidate(path := get_frozen_weights_path(self.run_path, candidate))
                return read_checkpoint(path)
        return None

    def _load_pinned_weights(self, backbone: str) -> Weights:
        """Return the run's own copy, or else a download with the digest that the run has recorded."""
        if backbone in CUSTOM_BACKBONES:  # `Candidate.code` identifies these.
            return download_weights(backbone)
        candidate = Candidate(colorization="", backbone=backbone, recipe=Recipe(), seed=0)
        with self.clock.pause():
            weights = self._read_stored_weights(candidate) or download_weights(backbone)
        hasher = hashlib.sha256()
        for name in sorted(weights):
            hasher.update(weights[name].tobytes())
        digest = hasher.hexdigest()[:16]
        if (expected := self.versions.setdefault(candidate.weights_key, digest)) != digest:
            raise InputError(
                f"The pretrained weights of {backbone} have the digest {digest}, but this run used "
                f"{expected}. Restore that version in the download cache, or choose another --out."
            )
        return weights

    def load_optional_weights(self, backbone: str) -> bool:
        """Return whether the weights are available. A failed download is reported once, as a note."""
        if backbone not in self.pretrained and backbone not in self._unavailable:
            try:
                self.load_weights((backbone,), {})
            except InputError as error:
                self._unavailable.add(backbone)
                logger.info(f"Note: The search continues without {backbone}. {error}")
        return backbone in self.pretrained

    def create_candidate(self, colorization: str, backbone: str, recipe: Recipe, seed: int) -> Candidate:
        weights = self.weights_digests.get(backbone, "")
        return Candidate(
            colorization=colorization,
            backbone=backbone,
            recipe=recipe,
            seed=seed,
            weights=weights,
            code=compute_code_digest(colorization, backbone, recipe.heads),
            architecture=self._architectures.get(backbone),
        )

    def build_network(self, candidate: Candidate, channel_count: int) -> Network:
        """Build the network in the driver, where invalid settings give one error and no retries."""
        try:
            return Network(candidate, channel_count, 2, self.pretrained[candidate.backbone])
        except (RuntimeError, ValueError, AssertionError, AttributeError, KeyError, TypeError) as error:
            cause = " ".join(str(error).split())[:300]
            weights_source = " from the weights file given" if candidate.weights else ""
            raise InputError(
                f"Cannot build {candidate.backbone} at {candidate.recipe.size} px{weights_source}: {cause}"
            ) from error
