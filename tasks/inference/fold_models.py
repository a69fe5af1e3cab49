"""Loading the fold models of one candidate and applying them to new samples."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import deepcopy
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tasks.colorizations.builtin import colorize_dataset
from tasks.data.dataset import Dataset
from tasks.heads import VOTING_HEADS, compute_head_logits
from tasks.inference.conv_bn_fusion import find_fusable_pairs, fuse_batch_norms
from tasks.kernel_heads import HeadParameters
from tasks.models.checkpoint import (
    get_frozen_weights_path,
    get_refit_weights_path,
    get_trial_weights_path,
    read_candidate,
    read_checkpoint,
    read_prefixed_arrays,
)
from tasks.models.network import Network
from tasks.models.reference import REFERENCE, compute_embeddings
from tasks.models.weight_init import SkipWeightInit
from tasks.plugins import check_registered
from tasks.pretrained import Weights
from tasks.runtime.device import as_tensor, map_in_threads, use_full_precision
from tasks.runtime.errors import InputError
from tasks.runtime.resources import get_core_count

_MIN_BATCH_SIZE = 8  # With smaller batches, reading the weights dominates the time.
_HEAD_BATCH_SIZE = 512


class LoadedModel(NamedTuple):
    """A network and the closed-form head parameters of its fold, or of every fold if it is frozen."""

    network: Network
    fold_parameters: list[dict[str, HeadParameters]]

    def compute_logits(self, head: str, features: Tensor) -> Tensor:
        """Return logits (folds, samples, classes) from features (samples, orientations, views, features)."""
        return torch.stack(
            [
                compute_head_logits(head, self.network, head_parameters, features)
                for head_parameters in self.fold_parameters
            ]
        )


class Outputs(NamedTuple):
    logits: dict[str, Tensor]  # By head: (folds, samples, classes). A refitted candidate has one fold.
    embeddings: list[Tensor]  # For each network: (samples, dimensions).


class FoldModels:
    def __init__(self, directory: Path, name: str, folds: Sequence[int], class_count: int) -> None:
        """Verify the weights files. They are loaded once, on first use."""
        self.weights_paths = [get_trial_weights_path(directory, name, fold) for fold in folds]
        for path in self.weights_paths:
            self.candidate = read_candidate(path)
            check_registered(self.candidate, path)
        self._trial_paths = list(self.weights_paths)
        self.frozen_weights_path = (
            get_frozen_weights_path(directory, self.candidate) if self.candidate.recipe.frozen else None
        )
        if self.frozen_weights_path:
            read_candidate(self.frozen_weights_path)
        self._model_paths = list(self.weights_paths)
        if self.candidate.recipe.refit:
            self._model_paths = [get_refit_weights_path(directory, name)]
            self.weights_paths += self._model_paths
            read_candidate(self._model_paths[0])
        self.class_count = class_count
        self._models: list[LoadedModel] = []

    def load_models(self, channel_count: int) -> list[LoadedModel]:
        """Return the models, loading them if necessary. `channel_count` is that of the colorized input."""
        if not self._models:
            # The worker thread restricts PyTorch to one core.
            (self._models,) = map_in_threads(self._read_networks, [channel_count])
        return self._models

    def _read_networks(self, channel_count: int) -> list[LoadedModel]:
        pretrained = read_checkpoint(self.frozen_weights_path) if self.frozen_weights_path else None
        with SkipWeightInit():
            template = Network(self.candidate, channel_count, self.class_count, pretrained)
        pairs = find_fusable_pairs(
            template.trunk, torch.zeros(1, template.trunk.channel_count, *[self.candidate.recipe.size] * 2)
        )
        # `train` clears any values that a backbone has cached from its weights.
        template.train().eval().requires_grad_(False)
        if self.frozen_weights_path:
            fold_parameters = [
                _read_state_and_heads(path, self.candidate.recipe.heads)[1] for path in self._model_paths
            ]
            models = [LoadedModel(template, fold_parameters)]
        else:
            models = []
            for path in self._model_paths:
                network = template if path == self._model_paths[-1] else deepcopy(template)
                state, head_parameters = _read_state_and_heads(path, self.candidate.recipe.heads)
                try:
                    network.load_state_dict(state)
                except RuntimeError as error:
                    raise InputError(
                        f"The tensors in {path} do not match the network of {self.candidate.backbone}. "
                        "Restore the file, or install the package versions listed in run.json."
                    ) from error
                models.append(LoadedModel(network, [head_parameters]))
        for network, _ in models:
            fuse_batch_norms(network.trunk, pairs)
        return models

    def colorize_dataset(self, dataset: Dataset) -> NDArray[np.generic]:
        stacks = dataset.stacks[self.candidate.recipe.shape]
        return colorize_dataset(self.candidate.colorization, stacks, dataset.encoding)

    def read_references(self) -> list[Weights]:
        """Return the stored reference arrays of each network. Those of format 1 have none."""
        references = [read_prefixed_arrays(path, REFERENCE) for path in self._trial_paths]
        if not all(references):
            return []
        if not self.frozen_weights_path:
            return references
        return [{name: np.concatenate([arrays[name] for arrays in references]) for name in references[0]}]

    def compute_network_checksum(self, channel_count: int) -> int:
        """Return a checksum of the networks' weights, which an update of the run does not change."""
        checksum = 0
        for network, _ in self.load_models(channel_count):
            for tensor in network.state_dict().values():
                checksum = zlib.crc32(tensor.cpu().contiguous().numpy().data, checksum)
        return checksum

    def compute_features(self, channels: NDArray[np.generic], device: torch.device) -> Tensor:
        """Return (samples, networks, orientations, views, features)."""
        pixels = as_tensor(channels)
        results = self._map_batches(
            lambda model, batch: model.network.compute_tta_features(pixels[batch].to(device)).cpu(),
            pixels.shape,
            device,
        )
        return torch.stack(list(map(torch.cat, results)), 1)

    def compute_outputs(
        self,
        channels: NDArray[np.generic],
        heads: Sequence[str],
        device: torch.device,
        on_progress: Callable[[float], None] = lambda _: None,
        features: Tensor | None = None,
    ) -> Outputs:
        """Return the outputs for `channels`, or for their cached `compute_features`."""
        pixels = as_tensor(channels)
        networks = [network for network, _ in self.load_models(channels.shape[1])]

        def compute_batch(model: LoadedModel, batch: slice) -> tuple[Tensor, Tensor]:
            values = (
                model.network.compute_tta_features(pixels[batch].to(device))
                if features is None
                else features[batch, networks.index(model.network)].to(device)
            )
            return torch.stack([model.compute_logits(head, values) for head in heads]), compute_embeddings(
                values
            )

        results = self._map_batches(
            compute_batch, channels.shape, device, on_progress, has_features=features is not None
        )
        logits = torch.cat([torch.cat([values for values, _ in batches], 2) for batches in results], 1)
        embeddings = [torch.cat([values for _, values in batches]) for batches in results]
        return Outputs(dict(zip(heads, logits, strict=True)), embeddings)

    @use_full_precision()
    def _map_batches[T](
        self,
        function: Callable[[LoadedModel, slice], T],
        shape: Sequence[int],
        device: torch.device,
        on_progress: Callable[[float], None] = lambda _: None,
        *,
        has_features: bool = False,
    ) -> list[list[T]]:
        """Return `function`, without gradients, for each model and batch of channels that have `shape`.

        `on_progress` is called after each batch with that batch's fraction of the total work.
        """
        sample_count, channel_count, *_ = shape
        models = self.load_models(channel_count)
        for network, _ in models:
            network.to(device)
        on_cpu = device.type == "cpu"
        batch_size = _HEAD_BATCH_SIZE if has_features else models[0].network.get_batch_size(device)
        if on_cpu:
            batch_size = min(batch_size, max(_MIN_BATCH_SIZE, -(-sample_count // get_core_count())))
        batches = [slice(start, start + batch_size) for start in range(0, sample_count, batch_size)]

        def run_job(job: tuple[LoadedModel, slice]) -> T:
            with torch.no_grad():
                return function(*job)

        jobs = list(product(models, batches))
        results = []
        for result in map_in_threads(run_job, jobs) if on_cpu else map(run_job, jobs):
            results.append(result)
            on_progress(1 / len(jobs))
        return [results[start : start + len(batches)] for start in range(0, len(results), len(batches))]


def _read_state_and_heads(
    path: Path, heads: Sequence[str]
) -> tuple[dict[str, Tensor], dict[str, HeadParameters]]:
    """Return the network's state dict and each closed-form head's parameters, stored as `head/name`."""
    tensors_by_head: dict[str, HeadParameters] = defaultdict(dict)
    for key, array in read_checkpoint(path).items():
        head, name = key.split("/", 1) if "/" in key else ("", key)
        tensors_by_head[head][name] = as_tensor(array)
    expected = {*heads, *(VOTING_HEADS if "vote" in heads else ())} - {"linear", "vote"}
    if missing := expected - tensors_by_head.keys():
        raise InputError(f"{path} has no arrays for its head {min(missing)!r}. Restore the file.")
    return tensors_by_head.pop("", {}), tensors_by_head
