"""Ensemble selection, evaluation, prediction and export."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from tasks.runtime.errors import InputError

if TYPE_CHECKING:
    from ensemble.inference.classifier import Classifier

__all__ = ["InputError", "load"]


def load(path: str | PathLike[str], *, gpu: bool = True, device: str | None = None) -> Classifier:
    """Return the classifier of a run directory or bundle.

    `device` is "cpu", "cuda" or "cuda:INDEX". The default is a usable GPU, unless `gpu` is false.
    """
    # Imported here so that selection and --help do not wait for PyTorch.
    from ensemble.inference.classifier import Classifier
    from tasks.runtime.device import get_default_device, parse_device

    return Classifier(Path(path), parse_device(device) if device else get_default_device(gpu))
