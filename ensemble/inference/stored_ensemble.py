"""Reading the ensemble of a run or bundle, with the weights of its members."""

from collections import defaultdict
from functools import cache, cached_property
from pathlib import Path
from typing import Any, cast

from ensemble.artifacts.bundle import BundleManifest
from ensemble.artifacts.fingerprints import read_training_fingerprints
from ensemble.artifacts.member_names import parse_member_name
from ensemble.artifacts.paths import BUNDLE_FILE, ENSEMBLE_FILE, SAMPLES_FILE
from ensemble.artifacts.run_record import read_run_record
from ensemble.artifacts.schema import Member, read_ensemble
from ensemble.artifacts.snapshot import read_snapshot
from ensemble.uncertainty.unknown_samples import NEIGHBOR_COUNT, ReferenceSet
from tasks.backbones.names import STATISTICS_BACKBONE
from tasks.inference.fold_models import FoldModels, read_verified_arrays
from tasks.io.parquet import read_parquet
from tasks.models.frozen_networks import FrozenNetworks
from tasks.plugins import load_plugins
from tasks.runtime.errors import InputError


class StoredEnsemble:
    def __init__(self, directory: Path) -> None:
        load_plugins()
        self.directory = directory
        read_snapshot(directory, self._read_files)

    def _read_files(self, directory: Path) -> None:
        """Read all that is needed from `directory`, so that a later update of the run has no effect."""
        if (manifest_path := directory / BUNDLE_FILE).exists():
            BundleManifest.read(manifest_path)  # Raises InputError for a newer format.
        self.record = read_run_record(directory)
        if not (ensemble_path := directory / ENSEMBLE_FILE).exists():
            raise InputError(
                f"{directory} has no ensemble.json. Finish the search, or run `ensemble-search select` on it."
            )
        self.ensemble = read_ensemble(ensemble_path)
        if self.ensemble.classes != self.record.classes:
            raise InputError(
                f"{ensemble_path} and run.json list different classes. "
                "Run `ensemble-search select` on the run again."
            )
        self.members: dict[str, dict[str, Member]] = defaultdict(dict)  # By candidate and head.
        self.models: dict[str, FoldModels] = {}
        frozen_networks = FrozenNetworks()
        read_frozen_weights = cache(read_verified_arrays)
        for member in self.ensemble.members:
            name, head, *_ = parse_member_name(member.name)
            if name not in self.models and name and Path(name).name == name:
                self.models[name] = FoldModels(
                    directory,
                    name,
                    self.record.folds,
                    len(self.record.classes),
                    frozen_networks,
                    read_frozen_weights,
                )
            if name not in self.models or head not in self.models[name].candidate.recipe.heads:
                raise InputError(
                    f"{ensemble_path} names {member.name!r}, which is not a member of this run. "
                    "Run `ensemble-search select` on the run again."
                )
            self.members[name][head] = member
        self.candidate_weights = {
            name: sum(member.weight for member in members.values()) for name, members in self.members.items()
        }
        self.shapes = {models.candidate.recipe.shape for models in self.models.values()}
        # By candidate, for those that read columns of the sheet.
        self.covariates = {
            name: covariates
            for name, models in self.models.items()
            if (covariates := models.candidate.recipe.covariates)
        }
        self.fingerprints = read_training_fingerprints(directory)
        samples_path = directory / SAMPLES_FILE  # A bundle holds no names.
        self.training_samples = (
            read_parquet(samples_path, ["sample", "label"]) if samples_path.exists() else None
        )

    def rank_candidates(self) -> list[str]:
        """Return the candidates in order of how well their features describe a whole image, then of weight.

        Frozen networks come first, because fine-tuning discards what does not separate the known classes.
        """

        def get_preference(name: str) -> tuple[float, ...]:
            candidate = self.models[name].candidate
            is_network = candidate.backbone != STATISTICS_BACKBONE
            return (
                name not in self.covariates,
                candidate.recipe.frozen,
                is_network,
                candidate.recipe.zoom == 1,
                self.candidate_weights[name],
            )

        return sorted(self.models, key=get_preference, reverse=True)

    @cached_property
    def _references(self) -> dict[str, list[ReferenceSet]]:
        """Return the reference sets of the one candidate that detects unknown samples, if any can."""
        for name in self.rank_candidates():
            references = self.models[name].references
            if references and all(len(arrays["rows"]) > NEIGHBOR_COUNT for arrays in references):
                return {name: [ReferenceSet(**cast(dict[str, Any], arrays)) for arrays in references]}
        return {}
