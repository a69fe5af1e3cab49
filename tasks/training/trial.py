"""The input and the result of a trial."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tasks.recipe import HeadName

type HeadLogits = dict[HeadName, NDArray[np.float32]]  # (validation samples, classes)


@dataclass(frozen=True)
class Split:
    labels: NDArray[np.int64]  # (samples,) class indices
    folds: NDArray[np.int64]  # (samples,)
    class_count: int
    units: NDArray[np.int64]  # (samples,) Samples of one unit are related, and lie in one fold.


@dataclass(frozen=True)
class Trial:
    fold: int
    logits: HeadLogits
    weights: bytes
    refit_weights: bytes | None = None  # The heads fitted on all folds. One trial of a job carries them.
    refit_logits: HeadLogits = field(default_factory=dict)  # Of those heads without each sample's unit.
