"""Loading the fold models of one candidate and applying them to new samples."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tasks.backbones.pretrained import Weights
from tasks.colorizations.builtin import colorize_dataset
from tasks.data.covariates import append_covariates
from tasks.data.dataset import Dataset
from tasks.heads import HeadParameters, compute_head_logits, list_parameter_groups
from tasks.inference.batches import CPU, get_device, map_batches
from tasks.inference.conv_bn_fusion import find_fusable_pairs, fuse_batch_norms
from tasks.models.checkpoint import (
    get_frozen_weights_path,
    get_refit_weights_path,
    get_trial_weights_path,
    read_candidate,
    read_checkpoint,
    read_prefixed_arrays,
)
from tasks.models.frozen_networks import FrozenNetworks
from tasks.models.network import Network
from tasks.models.reference import REFERENCE, compute_embeddings
from tasks.models.weight_init import SkipWeightInit
from tasks.plugins import check_registered
from tasks.runtime.device import as_tensor, map_in_threads
from tasks.runtime.errors import InputError

_HEAD_BATCH_SIZE = 512
_BUILD_LOCK = threading.Lock()  # Building the models releases the arrays that a second thread would read.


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


def read_verified_arrays(path: Path) -> Weights:
    read_candidate(path)
    return read_checkpoint(path)


class FoldModels:
    def __init__(
        self,
        directory: Path,
        name: str,
        folds: Sequence[int],
        class_count: int,
        frozen_networks: FrozenNetworks | None = None,
        read_frozen_weights: Callable[[Path], Weights] = read_verified_arrays,
    ) -> None:
        """Verify and read the weights files, which may change afterwards. Networks are built on first use.

        Candidates with the same `frozen_networks` and a caching `read_frozen_weights` share one copy of a
        frozen backbone.
        """
        self.class_count = class_count
        self._frozen_networks = frozen_networks or FrozenNetworks()
        self.weights_paths = [get_trial_weights_path(directory, name, fold) for fold in folds]
        for path in self.weights_paths:
            self.candidate = read_candidate(path)
            check_registered(self.candidate, path)
        recipe = self.candidate.recipe
        self.references = _read_references(self.weights_paths, recipe.frozen)
        if recipe.refit:
            refit_path = get_refit_weights_path(directory, name)
            self.weights_paths.append(refit_path)
            self._arrays = {refit_path: read_verified_arrays(refit_path)}
        else:
            self._arrays = {path: read_checkpoint(path) for path in self.weights_paths}
        self.frozen_weights_path = (
            get_frozen_weights_path(directory, self.candidate) if recipe.frozen else None
        )
        self._frozen_weights = (
            read_frozen_weights(self.frozen_weights_path) if self.frozen_weights_path else None
        )
        self._models: list[LoadedModel] = []

    def load_models(self, channel_count: int) -> list[LoadedModel]:
        """Return the models, which stay on the host. `channel_count` is that of the colorized input."""
        with _BUILD_LOCK:
            if not self._models:
                # The worker thread restricts PyTorch to one core.
                (self._models,) = map_in_threads(self._build_models, [channel_count])
                self._arrays = {}
                self._frozen_weights = None
        return self._models

    def _build_models(self, channel_count: int) -> list[LoadedModel]:
        recipe = self.candidate.recipe
        if self.frozen_weights_path:

            def build_fused_network() -> Network:
                network, pairs = self._build_network(channel_count, self._frozen_weights)
                fuse_batch_norms(network.trunk, pairs)
                return network

            network = self._frozen_networks.get_network(self.candidate, channel_count, build_fused_network)
            fold_parameters = [_split_arrays(*item, recipe.heads)[1] for item in self._arrays.items()]
            return [LoadedModel(network, fold_parameters)]
        template, pairs = self._build_network(channel_count, None)
        networks = [*(deepcopy(template) for _ in range(len(self._arrays) - 1)), template]
        models = []
        for network, (path, arrays) in zip(networks, self._arrays.items(), strict=True):
            state, head_parameters = _split_arrays(path, arrays, recipe.heads)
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

    def compute_features(self, channels: NDArray[np.generic], device: torch.device) -> Tensor:
        """Return (samples, networks, orientations, views, features)."""
        pixels = as_tensor(channels)

        def compute_batch(_: int, network: Network, rows: slice) -> Tensor:
            return network.compute_tta_features(pixels[rows].to(get_device(network))).cpu()

        networks = [network for network, _ in self.load_models(channels.shape[1])]
        return torch.stack(list(map(torch.cat, map_batches(compute_batch, networks, len(pixels), device))), 1)

    def compute_outputs(
        self,
        channels: NDArray[np.generic],
        heads: Sequence[str],
        device: torch.device,
        on_progress: Callable[[float], None] = lambda _: None,
        covariates: NDArray[np.float32] | None = None,
    ) -> Outputs:
        """Return the outputs for colorized samples. `covariates` is the result of `encode_covariates`."""
        pixels = as_tensor(channels)
        models = self.load_models(channels.shape[1])

        def compute_batch(index: int, network: Network, rows: slice) -> tuple[Tensor, Tensor]:
            features = network.compute_tta_features(pixels[rows].to(get_device(network))).cpu()
            if covariates is not None:
                features = as_tensor(append_covariates(features.numpy(), covariates[rows]))
            return _apply_heads(models[index], heads, features)

        networks = [network for network, _ in models]
        return _join_outputs(heads, map_batches(compute_batch, networks, len(pixels), device, on_progress))

    def classify_features(self, features: Tensor, channel_count: int, heads: Sequence[str]) -> Outputs:
        """Return the outputs for a result of `compute_features`."""
        models = self.load_models(channel_count)

        def compute_batch(index: int, _: Network, rows: slice) -> tuple[Tensor, Tensor]:
            return _apply_heads(models[index], heads, features[rows, index])

        networks = [network for network, _ in models]
        results = map_batches(compute_batch, networks, len(features), CPU, batch_size=_HEAD_BATCH_SIZE)
        return _join_outputs(heads, results)


def _read_references(trial_paths: Sequence[Path], is_frozen: bool) -> list[Weights]:
    """Return the stored reference arrays of each network. Those of format 1 have none."""
    references = [read_prefixed_arrays(path, REFERENCE) for path in trial_paths]
    if not all(references):
        return []
    if not is_frozen:
        return references
    return [{name: np.concatenate([arrays[name] for arrays in references]) for name in references[0]}]


def _apply_heads(model: LoadedModel, heads: Sequence[str], features: Tensor) -> tuple[Tensor, Tensor]:
    """Return logits (heads, folds, samples, classes) and embeddings (samples, dimensions)."""
    return torch.stack([model.compute_logits(head, features) for head in heads]), compute_embeddings(features)


def _join_outputs(heads: Sequence[str], results: list[list[tuple[Tensor, Tensor]]]) -> Outputs:
    """Concatenate `_apply_heads` over the models and their batches."""
    logits = torch.cat([torch.cat([values for values, _ in batches], 2) for batches in results], 1)
    embeddings = [torch.cat([values for _, values in batches]) for batches in results]
    return Outputs(dict(zip(heads, logits, strict=True)), embeddings)


def _split_arrays(
    path: Path, arrays: Weights, heads: Sequence[str]
) -> tuple[dict[str, Tensor], dict[str, HeadParameters]]:
    """Return the network's state dict and each closed-form head's parameters, stored as `head/name`."""
    tensors_by_head: dict[str, HeadParameters] = defaultdict(dict)
    for key, array in arrays.items():
        head, name = key.split("/", 1) if "/" in key else ("", key)
        tensors_by_head[head][name] = as_tensor(array)
    if missing := list_parameter_groups(heads) - tensors_by_head.keys():
        raise InputError(f"{path} has no arrays for its head {min(missing)!r}. Restore the file.")
    return tensors_by_head.pop("", {}), tensors_by_head
