"""A scikit-learn classifier whose `fit` runs a search."""

import logging
import tempfile
import weakref
from collections.abc import Collection, Generator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from ensemble import load
from ensemble.arrays import Floats
from ensemble.artifacts.paths import ENSEMBLE_FILE
from ensemble.artifacts.schema import Ensemble
from ensemble.export import export_bundle
from search.api import run_search
from tasks.io.atomic import write_atomic
from tasks.runtime.messages import result_logger

if TYPE_CHECKING:
    from ensemble.inference.classifier import Classifier

type Samples = Collection[ArrayLike | PathLike[str]]


@contextmanager
def _omit_results_with(directory: str | None) -> Generator[None]:
    """Drop the result lines that name a file in `directory`, which is about to be deleted."""

    def is_kept(record: logging.LogRecord) -> bool:
        return directory is None or directory not in record.getMessage()

    result_logger.addFilter(is_kept)
    try:
        yield
    finally:
        result_logger.removeFilter(is_kept)


class EnsembleSearchClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Search for an ensemble of image classifiers. `X` has one array or one path for each sample.

    budget: the wall time of each `fit`, such as "10m".
    backbones, colorizations: name either to train that grid instead of searching.
    settings: any others of docs/settings.md, such as {"folds": 5}.
    output_directory: each `fit` keeps its run, with the report, in a new subdirectory of it. Fits never
    share a run, because its networks could have been trained on the test samples of a cross-validation.

    After `fit`, `estimate_` is the cross-validated score and `run_directory_` the run, if it was kept.
    """

    _columns: list[int] | slice = slice(None)  # The run's column of each of `classes_`.

    def __init__(
        self,
        budget: str | None = None,
        *,
        backbones: Collection[str] | None = None,
        colorizations: Collection[str] | None = None,
        settings: Mapping[str, Any] | None = None,
        output_directory: str | PathLike[str] | None = None,
    ) -> None:
        self.budget = budget
        self.backbones = backbones
        self.colorizations = colorizations
        self.settings = settings
        self.output_directory = output_directory

    def fit(self, X: Samples, y: ArrayLike, groups: Collection[object] | None = None) -> Self:
        """Run the search. Samples with equal `groups` stay in one fold."""
        labels = column_or_1d(y, warn=True)
        check_classification_targets(labels)
        classes, indices = np.unique(labels, return_inverse=True)
        names = list(map(str, classes))
        options: dict[str, Any] = {
            "budget": self.budget,
            "backbones": self.backbones,
            "colorizations": self.colorizations,
        } | dict(self.settings or {})
        # The run knows classes by their text, whatever the type of the labels.
        if options.get("positive") is not None:
            options["positive"] = str(options["positive"])
        for name in "unscored", "order":
            if not isinstance(options.get(name), str | None):
                options[name] = list(map(str, options[name]))
        if self.output_directory is not None:
            Path(self.output_directory).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix="fit-", dir=self.output_directory, delete=self.output_directory is None
        ) as run:
            with _omit_results_with(run if self.output_directory is None else None):
                run_search(X, run, labels=[names[index] for index in indices], groups=groups, **options)
            export_bundle(run, self._create_bundle_directory())
        self.classes_ = classes
        self.run_directory_ = None if self.output_directory is None else Path(run)
        ensemble = Ensemble.read(Path(self._bundle.name, ENSEMBLE_FILE))
        self.estimate_ = ensemble.estimate
        self._columns = list(map(ensemble.classes.index, names))
        return self

    def predict_proba(self, X: Samples) -> Floats:
        """Return calibrated probabilities (samples, classes), in the order of `classes_`."""
        check_is_fitted(self)
        return self._load_classifier().predict_proba(X)[:, self._columns]

    def predict(self, X: Samples) -> NDArray[Any]:
        """Return each sample's class, with the type of the labels. A target rate sets a threshold."""
        check_is_fitted(self)
        classifier = self._load_classifier()
        indices = {name: index for index, name in enumerate(classifier.classes_[self._columns])}
        labels: NDArray[Any] = self.classes_[[indices[name] for name in classifier.predict(X)]]
        return labels

    def _create_bundle_directory(self) -> Path:
        self._bundle = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._classifier: Classifier | None = None
        weakref.finalize(self, self._bundle.cleanup)
        return Path(self._bundle.name)

    def _load_classifier(self) -> Classifier:
        self._classifier = self._classifier or load(
            self._bundle.name, gpu=(self.settings or {}).get("gpus_per_trial") != 0
        )
        return self._classifier

    def __getstate__(self) -> dict[str, Any]:
        """Return the state with the bundle's content, so that a pickle works on another machine."""
        state = dict(super().__getstate__())
        state.pop("_classifier", None)
        if bundle := state.pop("_bundle", None):
            files = filter(Path.is_file, Path(bundle.name).rglob("*"))
            state["_files"] = {file.relative_to(bundle.name).as_posix(): file.read_bytes() for file in files}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        files = state.pop("_files", {})
        super().__setstate__(state)
        if files:
            directory = self._create_bundle_directory()
            for name, content in files.items():
                write_atomic(directory / name, content)
