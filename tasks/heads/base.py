"""The interface of a head, and the input and the result of its fits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from tasks.models.network import Network
from tasks.models.pooling import FeatureBlock
from tasks.runtime.device import map_in_threads
from tasks.runtime.heartbeat import Heartbeat

type HeadParameters = dict[str, Tensor]
type ParameterGroups = dict[str, HeadParameters]  # By head, or by the name of a group that heads share.

NO_FOLD = -1  # Holds out no sample.
CHUNK_SIZE = 1024  # Samples that are processed at once.
FLOPS_PER_SECOND = 3e10  # Of float32 matrix products, on one AVX2 core.


class Fit(NamedTuple):
    """One fit of the heads, on every sample outside `fold`."""

    fold: int
    class_weights: Tensor  # (classes,), of the training samples
    seed: int


class FitResult(NamedTuple):
    parameters: ParameterGroups
    # By head, where they are a by-product: those of the held-out fold or, for `NO_FOLD`, those of every
    # sample from a head that is fitted without the sample's unit.
    logits: dict[str, Tensor]


@dataclass(frozen=True)
class FitProblem:
    """Several fits on the same features, so that a head can share the work that reads no label."""

    features: Tensor  # (samples, orientations, views, features); may be read-only
    blocks: Sequence[FeatureBlock]  # Of the last axis of `features`.
    labels: Tensor  # (samples,)
    class_weights: Tensor  # (classes,), of all samples
    folds: Tensor  # (samples,)
    fits: Sequence[Fit]
    units: Tensor | None = None  # (samples,)
    thread_count: int = 1
    heartbeat: Heartbeat = field(default_factory=Heartbeat)

    def select_training_data(self, fit: Fit) -> tuple[Tensor, Tensor]:
        """Return the features and the labels outside the fold of `fit`. Neither may be written to."""
        if fit.fold == NO_FOLD:
            return self.features, self.labels
        is_training = self.folds != fit.fold
        return self.features[is_training], self.labels[is_training]

    def map_items[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Return `function` of each item, computed in `thread_count` threads that record the heartbeat."""
        results = []
        for result in map_in_threads(function, items, self.thread_count):
            self.heartbeat.record()
            results.append(result)
        return results


class HeadFamily(ABC):
    """Heads that are fitted together. `tasks.heads.registry.HEADS` maps each head's name to its family."""

    @abstractmethod
    def fit(self, names: Sequence[str], problem: FitProblem) -> list[FitResult]:
        """Return the result of the heads `names` for each of `problem.fits`."""

    @abstractmethod
    def predict(self, name: str, network: Network, parameters: ParameterGroups, features: Tensor) -> Tensor:
        """Return CPU logits (samples, classes) for features (samples, orientations, views, features)."""

    def list_parameter_groups(self, name: str) -> list[str]:
        """Return the keys of `parameters` that `predict` reads."""
        return [name]

    def estimate_seconds(
        self, names: Sequence[str], sample_count: int, feature_count: int, fold_count: int
    ) -> float:
        """Return the duration of one fit for each fold and one on all samples, on one AVX2 core."""
        return 0


def flatten_features(features: Tensor) -> Tensor:
    """Average the views. Orientations are concatenated, because averaging them would erase chirality."""
    return (features.mean(2) if features.shape[2] > 1 else features).flatten(1)  # One view needs no copy.
