"""The dataset and pretrained weights of the trials, loaded and validated before Ray starts."""

import hashlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from search.config.settings import ANY_BACKBONE
from tasks.data.dataset import Dataset
from tasks.hub_architecture import HUB_PREFIX, read_hub_architecture
from tasks.models.network import Network
from tasks.pretrained import Weights, check_backbone, download_weights, read_weights
from tasks.recipe import Architecture, Candidate, Recipe
from tasks.runtime.errors import InputError
from tasks.runtime.messages import logger


@dataclass
class BackboneStore:
    dataset: Dataset
    median_side: int  # The median length of a sample's longer side, in px.
    pretrained: dict[str, Weights] = field(default_factory=dict)
    weights_digests: dict[str, str] = field(default_factory=dict)  # Of user-supplied weights files.
    download_seconds: float = 0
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
                start_time = time.monotonic()
                try:
                    self.pretrained[backbone] = download_weights(backbone)
                    continue
                except InputError:
                    if ANY_BACKBONE not in files:
                        raise
                    files[backbone] = files.pop(ANY_BACKBONE)
                finally:
                    self.download_seconds += time.monotonic() - start_time
            self.pretrained[backbone] = read_weights(files[backbone])
            self.weights_digests[backbone] = hashlib.sha256(files[backbone].read_bytes()).hexdigest()[:12]
        if ANY_BACKBONE in files:
            raise InputError(f"--weights has no backbone name. Use --weights NAME={files[ANY_BACKBONE]}")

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
