"""The run directory, which is the only record of a run. Only the driver writes to it."""

import hashlib
import json
import shutil
import threading
from collections import Counter
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ensemble.artifacts.columns import write_columns
from ensemble.artifacts.fingerprints import encode_descriptors
from ensemble.artifacts.paths import (
    FINGERPRINT_FILE,
    LOG_FILE,
    LOGITS_DIRECTORY,
    REMOVED_FILE,
    RUN_FILE,
    SAMPLES_FILE,
    WEIGHTS_DIRECTORY,
)
from ensemble.artifacts.run_record import RunRecord, read_run_record
from ensemble.artifacts.schema import FORMAT
from ensemble.pool.builder import REFIT_COLUMN
from search.config.settings import Settings
from search.storage.backend import Store
from search.storage.run_data import RunData
from tasks.backbones.pretrained import Weights
from tasks.data.folds import find_units
from tasks.features.store import FeatureStore, get_test_variant
from tasks.io.atomic import create_output_list, write_atomic
from tasks.io.output_kinds import TRIAL_NAME
from tasks.io.parquet import read_parquet, write_parquet
from tasks.models.checkpoint import (
    DamagedCheckpointError,
    get_frozen_weights_path,
    get_refit_weights_path,
    get_trial_stem,
    get_trial_weights_path,
    read_candidate,
    serialize_checkpoint,
)
from tasks.plugins import check_registered, compute_code_digest
from tasks.recipe import Candidate, HeadName
from tasks.runtime.errors import InputError
from tasks.runtime.messages import logger
from tasks.training.trial import Split, Trial

_RECORDED_LIBRARIES = (
    "ensemble-search",
    "torch",
    "torchvision",
    "timm",
    "ray",
    "optuna",
    "numpy",
    "scikit-learn",
)


def list_trial_files(path: Path) -> list[Path]:
    """Return the logits files in the run directory `path`."""
    files = path.glob(f"{LOGITS_DIRECTORY}/[!.]*.parquet")
    return sorted(file for file in files if TRIAL_NAME.fullmatch(file.name))


def read_started_run(path: Path) -> RunRecord | None:
    """Return the record of the run in `path`, or None if it has no trials yet."""
    return read_run_record(path) if list_trial_files(path) else None


def _get_logits_path(directory: Path, candidate: Candidate, fold: int) -> Path:
    return directory / LOGITS_DIRECTORY / f"{get_trial_stem(candidate.name, fold)}.parquet"


def renew_candidate(candidate: Candidate) -> Candidate:
    """Return `candidate` with the current digest of its plug-in code. Format 2 stored none to compare."""
    if not candidate.code:
        return candidate
    code = compute_code_digest(candidate.colorization, candidate.backbone, candidate.recipe.heads)
    return candidate.model_copy(update={"code": code})


class RunDirectory:
    def __init__(
        self, store: Store, data: RunData, settings: Settings, feature_store: Store | None = None
    ) -> None:
        """Start a run, or resume one. If it `is_outdated`, its trials are for `update_run` alone.

        An update is built in a directory of its own, with the `feature_store` of the run.
        """
        dataset = data.dataset
        folds = data.folds
        self.data = data
        path = store.path
        self.store = store
        self.path = path
        self._feature_store = feature_store or store
        self.log_path = self._feature_store.path / LOG_FILE
        self.deletion_lock = threading.Lock()  # Hold it to read trial files that must not be deleted.
        self.class_names = tuple(dataset.classes)
        class_indices = {name: index for index, name in enumerate(self.class_names)}
        labels = np.array([class_indices[str(label)] for label in dataset.labels])
        self.split = Split(labels, folds, len(class_indices), find_units(dataset))
        groups = pa.array(dataset.groups) if dataset.groups else pa.nulls(len(folds), pa.string())
        self.samples = pa.table(
            {"sample": dataset.ids, "label": dataset.labels, "group": groups, "fold": folds}
        )
        self.previous_record = previous_record = read_started_run(path)
        files = list_trial_files(path)
        self._verified_paths: set[Path] = set()
        self.trials = {file.stem: candidate for file in files if (candidate := self._read_valid_trial(file))}
        self.damaged_paths = [file for file in files if file.stem not in self.trials]
        stored_versions = previous_record.versions if previous_record else {}
        self.record = RunRecord(
            classes=self.class_names,
            folds=tuple(np.unique(folds).tolist()),
            fingerprint=hashlib.sha256(repr([dataset.digests, dataset.labels]).encode()).hexdigest(),
            encoding=dataset.encoding,
            color_mode=dataset.color_mode,
            layout=settings.layout,
            description=dataset.description,
            selection=settings.selection,
            steered=previous_record.steered if previous_record else (),
            timing=previous_record.timing if previous_record else None,
            updates=previous_record.updates if previous_record else (),
            grouping=data.grouping,
            data=data.path,
            settings=settings.model_dump(mode="json"),
            versions=stored_versions | {library: version(library) for library in _RECORDED_LIBRARIES},
        )

    @property
    def is_outdated(self) -> bool:
        """Return whether stored trials belong to earlier data or to earlier plug-in code."""
        candidates = set(self.trials.values())
        return bool(self.data.update) or set(map(renew_candidate, candidates)) != candidates

    def open_features(self, candidate: Candidate, variant: str = "") -> FeatureStore:
        weights_digest = self.record.versions.get(candidate.weights_key, "")
        return FeatureStore(
            self._feature_store.path, candidate, self.record.encoding, weights_digest, variant
        )

    def delete_features(self, candidate: Candidate, variant: str) -> None:
        for path in self.open_features(candidate, variant).list_shards():
            self._feature_store.delete_file(path)

    def require_disk_space(self, required_bytes: int) -> None:
        if required_bytes > (free_bytes := shutil.disk_usage(self.path).free):
            raise InputError(
                f"The trials will write about {required_bytes / 1e9:.2f} GB, and {self.path} has "
                f"{free_bytes / 1e9:.2f} GB free. "
                "Free disk space, or train fewer seeds or smaller backbones."
            )

    def initialize_files(self) -> None:
        """Write the run's first files. A command rejected before this call changes nothing."""
        if self.store is self._feature_store:  # The files of an update enter the list when they are copied.
            create_output_list(self.path, LOG_FILE)
        if not self.previous_record or self.previous_record.format < FORMAT:  # Otherwise an update does it.
            self._write_samples()
        write_columns(self.path, self.data.dataset, self.record.description, "train")
        self.update_record()
        for file in self.damaged_paths:
            logger.info(f"A file of the trial {file.stem} is damaged or missing. It counts as incomplete.")
            file.replace(file.with_name(f".{file.name}.damaged"))
            self.store.delete_file(file)

    def _write_samples(self) -> None:
        dataset = self.data.dataset
        fingerprints = {
            "sample": dataset.ids,
            "pixels": dataset.digests,
            "descriptor": encode_descriptors(dataset),
        }
        write_parquet(self.path / FINGERPRINT_FILE, pa.table(fingerprints))
        if self.data.removed:
            write_parquet(
                self.path / REMOVED_FILE,
                pa.Table.from_pylist([sample._asdict() for sample in self.data.removed]),
            )
        write_parquet(self.path / SAMPLES_FILE, self.samples)

    def append_log(self, message: str) -> None:
        # A full disk is reported by the next write of a trial.
        with suppress(OSError), self.log_path.open("a", encoding="utf-8") as log:
            print(message, file=log)

    def update_record(self, **changes: Any) -> None:
        self.record = self.record.model_copy(update=changes)
        write_atomic(self.path / RUN_FILE, self.record.model_dump_json(indent=2) + "\n")
        self.store.sync_changes()

    def _read_valid_trial(self, logits_path: Path) -> Candidate | None:
        """Return the candidate of a trial, or None if any of its files is damaged or missing."""
        try:
            table = read_parquet(logits_path, ["member", "sample", "label", "logits", "fold", "group"])
        except InputError:
            return None
        stored_classes = self.previous_record.classes if self.previous_record else self.class_names
        if (table.schema.metadata or {}).get(b"classes") != json.dumps(stored_classes).encode():
            return None
        try:
            candidate = read_candidate(self.path / WEIGHTS_DIRECTORY / f"{logits_path.stem}.safetensors")
            shared_paths = (
                {get_frozen_weights_path(self.path, candidate)} if candidate.recipe.frozen else set()
            )
            if candidate.recipe.refit:
                shared_paths.add(get_refit_weights_path(self.path, candidate.name))
            for path in shared_paths - self._verified_paths:
                read_candidate(path)
                self._verified_paths.add(path)
        except DamagedCheckpointError:
            return None
        check_registered(candidate, logits_path, verify_code=False)  # An update renews old code.
        return candidate

    def list_missing_folds(self, candidate: Candidate) -> list[int]:
        name = candidate.name
        return [fold for fold in self.record.folds if get_trial_stem(name, fold) not in self.trials]

    def list_complete_candidates(self) -> list[Candidate]:
        counts = Counter(list(self.trials.values()))  # Copied atomically: another thread adds trials.
        return [candidate for candidate, count in counts.items() if count == len(self.record.folds)]

    def read_logits(self, candidate: Candidate, fold: int) -> NDArray[np.float32]:
        """Return the logits of one trial: (heads, samples of the fold, classes)."""
        column = read_parquet(_get_logits_path(self.path, candidate, fold), ["logits"])["logits"]
        values: NDArray[np.float32] = column.combine_chunks().flatten().to_numpy()
        return values.reshape(len(candidate.members), -1, len(self.class_names))

    def delete_trials(self, candidate: Candidate) -> None:
        with self.deletion_lock:
            for fold in self.record.folds:
                self.trials.pop(get_trial_stem(candidate.name, fold), None)
                self.store.delete_file(_get_logits_path(self.path, candidate, fold))
                self.store.delete_file(get_trial_weights_path(self.path, candidate.name, fold))
                if not candidate.recipe.frozen:
                    self.delete_features(candidate, get_test_variant(candidate, fold))

    def write_trial(self, candidate: Candidate, trial: Trial, pretrained: Weights) -> None:
        """Store a trial. The logits are written last, because they mark it as complete."""
        backbone_path = get_frozen_weights_path(self.path, candidate)
        if candidate.recipe.frozen and backbone_path not in self._verified_paths:
            write_atomic(backbone_path, serialize_checkpoint(candidate, pretrained))
            self.store.upload_files(backbone_path)
            self._verified_paths.add(backbone_path)
        if trial.refit_weights:
            refit_path = get_refit_weights_path(self.path, candidate.name)
            write_atomic(refit_path, trial.refit_weights)
            self.store.upload_files(refit_path)
        weights_file = get_trial_weights_path(self.path, candidate.name, trial.fold)
        logits_file = _get_logits_path(self.path, candidate, trial.fold)
        write_atomic(weights_file, trial.weights)
        rows = self.samples.filter(self.split.folds == trial.fold)
        table = pa.concat_tables(_build_logits_table(candidate, head, rows, trial) for head in trial.logits)
        metadata = {"classes": json.dumps(self.class_names)}
        write_parquet(logits_file, table.replace_schema_metadata(metadata))
        self.store.upload_files(weights_file, logits_file)
        self.trials[get_trial_stem(candidate.name, trial.fold)] = candidate


def _build_logits_table(candidate: Candidate, head: HeadName, rows: pa.Table, trial: Trial) -> pa.Table:
    def to_lists(logits: NDArray[np.float32]) -> pa.Array:
        offsets = np.arange(0, logits.size + 1, logits.shape[1], dtype=np.int32)
        return pa.ListArray.from_arrays(offsets, logits.ravel())

    constants = candidate.model_dump(include={"colorization", "backbone", "seed"}) | {"head": head}
    columns = {
        "member": pa.repeat(candidate.members[head], len(rows)),
        "sample": rows["sample"],
        "label": rows["label"],
        "logits": to_lists(trial.logits[head]),
        "fold": rows["fold"],
        "group": rows["group"],
    } | {name: pa.repeat(value, len(rows)) for name, value in constants.items()}
    if trial.refit_logits:
        columns[REFIT_COLUMN] = to_lists((trial.logits | trial.refit_logits)[head])
    return pa.table(columns)
