"""The frozen networks of a process, which its threads and the views of one backbone share."""

import threading
from collections.abc import Hashable
from copy import copy

import torch

from tasks.colorizations.builtin import COLORIZATIONS
from tasks.models.network import Network
from tasks.pretrained import Weights
from tasks.recipe import BACKBONE_FIELDS, Candidate

_CAPACITY = 2  # The heads of one backbone are fitted while the next one extracts.


class FrozenNetworks:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._networks: dict[Hashable, Network] = {}
        self._lock = threading.Lock()

    def get_network(self, candidate: Candidate, channel_count: int, pretrained: Weights) -> Network:
        """Return the network of `candidate`, whose layers are built only if no recent one has them."""
        colorization = COLORIZATIONS[candidate.colorization]
        layers = candidate.recipe.model_dump_json(include=set(BACKBONE_FIELDS))
        key = candidate.weights_key, candidate.code, layers, colorization.show, channel_count
        with self._lock:
            if key not in self._networks:
                if len(self._networks) == _CAPACITY:
                    del self._networks[next(iter(self._networks))]
                # A frozen candidate does not use the linear layer, so its class count is arbitrary.
                self._networks[key] = Network(candidate, channel_count, 2, pretrained).to(self._device)
            network = copy(self._networks[key])
        network.recipe = candidate.recipe
        network.colorization = colorization
        return network

    def clear(self) -> None:
        with self._lock:
            self._networks.clear()
