"""Loading the fold models of one candidate and applying them to new samples."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from copy import copy, deepcopy
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tasks.colorizations.builtin import COLORIZATIONS, colorize_dataset
from tasks.data.dataset import Dataset
from tasks.formats.encoding import Encoding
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
from tasks.recipe import BACKBONE_FIELDS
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
    def __init__(
        self,
        directory: Path,
        name: str,
        folds: Sequence[int],
        class_count: int,
        frozen_networks: dict[Hashable, Network] | None = None,
    ) -> None:
        """Verify the weights files. They are loaded once, on first use.

        Candidates with the same `frozen_networks` share one copy of a frozen backbone.
        """
        self._frozen_networks = {} if frozen_networks is None else frozen_networks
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
        recipe = self.candidate.recipe
        if self.frozen_weights_path:
            colorization = COLORIZATIONS[self.candidate.colorization]
            layers = recipe.model_dump_json(include=set(BACKBONE_FIELDS))
            key = self.frozen_weights_path, layers, colorization.show, channel_count
            if key not in self._frozen_networks:
                network, pairs = self._build_network(channel_count, read_checkpoint(self.frozen_weights_path))
                fuse_batch_norms(network.trunk, pairs)
                self._frozen_networks[key] = network
            network = copy(self._frozen_networks[key])
            network.recipe = recipe
            network.colorization = colorization
            return [
                LoadedModel(
                    network, [_read_state_and_heads(path, recipe.heads)[1] for path in self._model_paths]
                )
            ]
        template, pairs = self._build_network(channel_count, None)
        models = []
        for path in self._model_paths:
            network = template if path == self._model_paths[-1] else deepcopy(template)
            state, head_parameters = _read_state_and_heads(path, recipe.heads)
            try:
                network.load_state_dict(state)
            except RuntimeError as error:
                raise InputError(
                    f"The tensors in {path} do not match the network of {self.candidate.backbone}. "
                    "Restore the file, or install the package versions listed in run.json."
                ) from error
            fuse_batch_norms(network.trunk, pairs)
            models.append(LoadedModel(network, [head_parameters]))
        return models

    def _build_network(
        self, channel_count: int, pretrained: Weights | None
    ) -> tuple[Network, list[tuple[str, str]]]:
        """Return the network in inference mode, and its fusable pairs of layers."""
        with SkipWeightInit():
            network = Network(self.candidate, channel_count, self.class_count, pretrained)
        size = self.candidate.recipe.size
        pairs = find_fusable_pairs(network.trunk, torch.zeros(1, network.trunk.channel_count, size, size))
        # `train` clears any values that a backbone has cached from its weights.
        return network.train().eval().requires_grad_(False), pairs

    def colorize_dataset(
        self, dataset: Dataset, rows: NDArray[np.int64] | None = None
    ) -> NDArray[np.generic]:
        stacks = dataset.read_stacks(self.candidate.recipe.shape, rows)
        return colorize_dataset(self.candidate.colorization, stacks, dataset.encoding)

    def count_channels(self, encoding: Encoding) -> int:
        """Return the number of planes of a colorized sample."""
        stacks = np.zeros((1, encoding.channels, 16, 16), np.uint8)
        return int(colorize_dataset(self.candidate.colorization, stacks, encoding).shape[1])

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
    ) -> Outputs:
        """Return the outputs for colorized samples."""
        pixels = as_tensor(channels)

        def compute_batch(model: LoadedModel, batch: slice) -> tuple[Tensor, Tensor]:
            return _apply_heads(model, heads, model.network.compute_tta_features(pixels[batch].to(device)))

        return _join_outputs(heads, self._map_batches(compute_batch, channels.shape, device, on_progress))

    def classify_features(
        self, features: Tensor, channel_count: int, heads: Sequence[str], device: torch.device
    ) -> Outputs:
        """Return the outputs for a result of `compute_features`."""
        networks = [network for network, _ in self.load_models(channel_count)]

        def compute_batch(model: LoadedModel, batch: slice) -> tuple[Tensor, Tensor]:
            return _apply_heads(model, heads, features[batch, networks.index(model.network)].to(device))

        shape = len(features), channel_count
        return _join_outputs(heads, self._map_batches(compute_batch, shape, device, has_features=True))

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


def _apply_heads(model: LoadedModel, heads: Sequence[str], features: Tensor) -> tuple[Tensor, Tensor]:
    """Return logits (heads, folds, samples, classes) and embeddings (samples, dimensions)."""
    return torch.stack([model.compute_logits(head, features) for head in heads]), compute_embeddings(features)


def _join_outputs(heads: Sequence[str], results: list[list[tuple[Tensor, Tensor]]]) -> Outputs:
    """Concatenate `_apply_heads` over the models and their batches."""
    logits = torch.cat([torch.cat([values for values, _ in batches], 2) for batches in results], 1)
    embeddings = [torch.cat([values for _, values in batches]) for batches in results]
    return Outputs(dict(zip(heads, logits, strict=True)), embeddings)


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
