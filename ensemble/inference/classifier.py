"""The ensemble of a run or bundle, ready to classify new samples."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import lru_cache
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from ensemble.arrays import Floats, Ints
from ensemble.artifacts.fingerprints import encode_descriptors
from ensemble.artifacts.schema import TestScore
from ensemble.inference.cached_features import compute_cached_outputs
from ensemble.inference.evaluation import score_predictions
from ensemble.inference.new_data import Units, list_new_samples, list_units
from ensemble.inference.predictions import Predictions
from ensemble.inference.stored_ensemble import StoredEnsemble
from ensemble.pool.units import average_rows, list_unit_rows
from ensemble.scoring.fusion import apply_calibration, fuse_logits
from ensemble.scoring.thresholds import get_threshold, predict_classes
from ensemble.uncertainty.unknown_samples import score_unknown
from tasks.colorizations.builtin import colorize_dataset
from tasks.data.color_mode import (
    ColorMode,
    find_color_mismatches,
    find_color_problems,
    format_color_mismatches,
)
from tasks.data.covariates import Columns, check_columns, encode_covariates, gather_columns
from tasks.data.dataset import Dataset, load_dataset
from tasks.data.description import format_skipped
from tasks.data.folds import encode_values
from tasks.data.resize import Shape
from tasks.discovery.arrays import list_given_samples
from tasks.discovery.containers.staging import stage_containers
from tasks.discovery.layout import Layout
from tasks.discovery.scan import Manifest
from tasks.formats.encoding import get_outside_range_mask
from tasks.runtime.errors import InputError
from tasks.runtime.progress import track_progress
from tasks.runtime.text import format_count, format_list

type Data = str | PathLike[str] | Collection[ArrayLike | PathLike[str]]

CHUNK_VALUE_COUNT = 2**28  # Maximum number of resized pixel values and logit bytes per chunk.


class Classifier(StoredEnsemble):
    """A stored ensemble. `data` is a path, as for the commands, or one array or path per sample."""

    def __init__(self, directory: Path, device: torch.device) -> None:
        super().__init__(directory)
        self.device = device

    @property
    def classes_(self) -> NDArray[np.str_]:
        """Return the class names, in the order of the columns of `predict_proba`."""
        return np.array(self.record.classes)

    def predict(self, data: Data, units: Units = None) -> NDArray[np.str_]:
        """Return each sample's class: (samples,), which is the most probable one without a threshold."""
        labels: NDArray[np.str_] = self.classes_[
            predict_classes(
                self.predict_proba(data, units), get_threshold(self.ensemble, self.record.classes)
            )
        ]
        return labels

    def predict_proba(self, data: Data, units: Units = None) -> Floats:
        """Return calibrated probabilities: (samples, classes). Warn of samples outside the run's range."""
        predictions = self.classify(data, units=units)
        if outside_count := int(predictions.outside_range.sum()):
            count_text = format_count(outside_count, "sample")
            message = f"{count_text} far outside the range of the training data; see `classify`."
            warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parent),), stacklevel=2)
        return predictions.probabilities

    def score(self, data: Data, labels: Collection[object], units: Units = None) -> float:
        """Return the run's metric on `data`. Labels are compared as text."""
        predictions = self.classify(data, units=units)
        if len(labels) != len(predictions.ids):
            raise InputError(f"There are {len(predictions.ids):,} samples, but {len(labels):,} labels.")
        if unknown := set(map(str, labels)).difference(predictions.classes):
            raise InputError(
                f"The run has no class {min(unknown)!r}. It has {format_list(predictions.classes, 20)}."
            )
        predictions = replace(predictions, labels=list(map(str, labels)))
        if None in predictions.merge_units().labels:
            raise InputError("The samples of one unit have different labels. Give each unit one label.")
        return self.score_predictions(predictions).score

    def classify(self, data: Data, layout: Layout | None = None, units: Units = None) -> Predictions:
        """Return the probabilities, with each sample's id, label and group. An array's id is its index.

        `layout` describes a path whose layout differs from that of the training data.
        `units` replaces the run's --unit for a path, or has one value for each sample.
        """
        with stage_containers():
            if isinstance(data, str | PathLike):
                manifest = list_new_samples(Path(data), layout or Layout(), self.record)
                units = self.ensemble.unit if units is None else units
            else:
                manifest = list_given_samples(data, encoding=self.record.encoding)
            return self.classify_manifest(manifest, list_units(manifest, units))

    def classify_manifest(self, manifest: Manifest, units: list[str] | None = None) -> Predictions:
        encoding = self.record.encoding
        samples = manifest.samples
        values_per_sample = encoding.channels * sum(shape.size**2 for shape in self.shapes)
        logit_bytes_per_sample = (
            8 * len(self.ensemble.members) * len(self.record.folds) * len(self.record.classes)
        )
        notes = format_skipped(manifest.diagnostics.skipped)
        for covariates in self.covariates.values():
            notes += [f"Note: {note}" for note in check_columns(covariates, gather_columns(samples))]
        ids = [sample.id for sample in samples]
        color_modes: list[ColorMode | None] = []
        parts = []
        completed_count = 0.0

        def advance(sample_count: float) -> None:
            nonlocal completed_count
            completed_count += sample_count
            report_progress("Classifying", completed_count, len(samples))

        with track_progress() as report_progress:
            for chunk in manifest.iter_chunks(
                max(1, CHUNK_VALUE_COUNT // (values_per_sample + logit_bytes_per_sample))
            ):
                dataset = load_dataset(chunk, self.shapes, reference_encoding=encoding)
                color_modes += dataset.color_modes
                if problems := find_color_problems(self.record.color_mode, color_modes, ids):
                    raise InputError(problems[0])
                part = self.classify_dataset(dataset, advance)
                parts.append(part if units else replace(part, logits=np.empty((len(part.ids), 0))))
                notes += [f"Note: {note}" for note in dataset.notes]
                del dataset  # Otherwise two chunks are in memory while the next one loads.
        predictions = Predictions.concatenate(parts)
        predictions.outside_range[find_color_mismatches(self.record.color_mode, color_modes)] = True
        notes += [
            f"Note: {note}" for note in format_color_mismatches(self.record.color_mode, color_modes, ids)
        ]
        predictions = replace(predictions, groups=[sample.group for sample in samples], notes=notes)
        return self.pool_units(predictions, units) if units else predictions

    def pool_units(self, predictions: Predictions, units: list[str]) -> Predictions:
        """Return `predictions` with the probabilities from the mean logits of each sample's unit."""
        logits = average_rows(predictions.logits, list(list_unit_rows(units).values()))
        return replace(
            predictions,
            probabilities=self._fuse_folds(logits)[encode_values(units)],
            logits=np.empty((len(units), 0)),
            units=list(units),
        )

    def _fuse_folds(self, logits: Floats) -> Floats:
        """Return the calibrated mean over folds of the fused logits: (samples, folds, members, classes)."""
        scores = [fuse_logits(self.ensemble.members, values) for values in logits.transpose(1, 2, 0, 3)]
        return apply_calibration(np.mean(scores, 0), self.ensemble.calibration)

    def classify_dataset(
        self,
        dataset: Dataset,
        advance: Callable[[float], None] = lambda _: None,
        *,
        use_feature_store: bool = False,
        columns: Columns | None = None,
    ) -> Predictions:
        """Return the predictions of each sample alone.

        `advance` receives the work completed since its previous call, in units of samples. With
        `use_feature_store`, only samples without stored features are decoded, and their features are stored.
        `columns` replaces the sheet of `dataset`.
        """
        covariates = {
            name: encode_covariates(encodings, columns or gather_columns(dataset.samples))
            for name, encodings in self.covariates.items()
        }
        read_stacks = lru_cache(1)(dataset.read_stacks)

        @lru_cache(1)
        def colorize(shape: Shape, colorization: str) -> NDArray[np.generic]:
            return colorize_dataset(colorization, read_stacks(shape), dataset.encoding)

        inputs = {
            name: (models.candidate.recipe.shape, models.candidate.colorization)
            for name, models in self.models.items()
        }
        samples_per_candidate = len(dataset.ids) / len(self.models)
        logits: dict[str, Floats] = {}
        ood_scores: Floats = np.full(len(dataset.ids), np.nan)
        neighbor_rows: Ints = np.empty((len(dataset.ids), 0), np.int64)
        for name in sorted(inputs, key=inputs.__getitem__):
            models = self.models[name]
            heads = list(self.members[name])
            outputs = None
            if use_feature_store:
                outputs = compute_cached_outputs(
                    self.directory, self.record, models, dataset, heads, self.device, covariates.get(name)
                )
            outputs = outputs or models.compute_outputs(
                colorize(*inputs[name]),
                heads,
                self.device,
                lambda fraction: advance(fraction * samples_per_candidate),
                covariates.get(name),
            )
            logits |= {f"{name}-{head}": values.numpy() for head, values in outputs.logits.items()}
            if references := self._references.get(name):
                embeddings: list[Floats] = [values.numpy() for values in outputs.embeddings]
                ood_scores, neighbor_rows = score_unknown(references, embeddings)
        torch.cuda.empty_cache()  # Returns the memory of the batches to other processes.
        outside_range = np.zeros(len(dataset.ids), bool)
        if dataset.stacks:  # Test data is not decoded in advance, and its outputs have no such column.
            outside_range = get_outside_range_mask(self.record.encoding, dataset.stacks[max(self.shapes)])
        member_logits = np.broadcast_arrays(*(logits[member.name] for member in self.ensemble.members))
        sample_logits = np.stack(member_logits).transpose(2, 1, 0, 3)
        return Predictions(
            ids=dataset.ids,
            classes=self.record.classes,
            probabilities=self._fuse_folds(sample_logits),
            outside_range=outside_range,
            ood_scores=ood_scores,
            neighbor_rows=neighbor_rows,
            labels=dataset.labels,
            groups=dataset.list_groups(),
            digests=dataset.digests,
            descriptors=encode_descriptors(dataset),
            notes=[],
            logits=sample_logits,
            units=[None] * len(dataset.ids),
            threshold=get_threshold(self.ensemble, self.record.classes),
        )

    def score_predictions(self, predictions: Predictions) -> TestScore:
        return score_predictions(self.ensemble, predictions)
