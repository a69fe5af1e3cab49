"""Frozen networks, which threads and the views of one backbone share."""

import math
import threading
from collections.abc import Callable, Hashable
from copy import copy

from tasks.colorizations.builtin import COLORIZATIONS
from tasks.models.network import Network
from tasks.recipe import BACKBONE_FIELDS, Candidate


class FrozenNetworks:
    def __init__(self, capacity: float = math.inf) -> None:
        """Beyond `capacity`, the oldest network is evicted."""
        self._capacity = capacity
        self._networks: dict[Hashable, Network] = {}
        self._lock = threading.Lock()

    def get_network(self, candidate: Candidate, channel_count: int, build: Callable[[], Network]) -> Network:
        """Return the network of `candidate`. `build` is called only if no other has the same layers."""
        colorization = COLORIZATIONS[candidate.colorization]
        layers = candidate.recipe.model_dump_json(include=set(BACKBONE_FIELDS))
        key = candidate.weights_key, candidate.code, layers, colorization.show, channel_count
        with self._lock:
            if key not in self._networks:
                if len(self._networks) == self._capacity:
                    del self._networks[next(iter(self._networks))]
                self._networks[key] = build()
            network = copy(self._networks[key])
        network.recipe = candidate.recipe
        network.colorization = colorization
        return network

    def clear(self) -> None:
        with self._lock:
            self._networks.clear()
