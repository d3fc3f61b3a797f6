"""The fast layout's backend: three sessions over caches that stay where the graphs run."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from runtime.backends.cache import Cache
from runtime.backends.fast_batch import FastBatch
from runtime.backends.memory import HostMemory, Memory
from runtime.backends.runner import Runner
from runtime.backends.sessions import Placement, Session
from runtime.backends.step import Array, pad_right
from runtime.bundle import Bundle
from runtime.errors import BundleError


class FastBackend:
    def __init__(self, bundle: Bundle, placement: Placement) -> None:
        self.network = network = bundle.manifest.network
        self.placement = placement
        self.device = placement.name
        graphs = bundle.graphs(placement.device_type)
        needed = ["encoder", "decoder_init"] * network.has_encoder + ["decoder_with_past"]
        if not set(needed) <= set(graphs) or network.self_cache is None:
            raise BundleError(f"{bundle.folder} lacks a graph for {self.device}. Convert again.")
        self.self_shape = network.self_cache
        self.sessions: dict[str, Session] = {name: placement.open(graphs[name]) for name in needed}
        self.memory: Memory = HostMemory()

    def open(self) -> FastBatch:
        return FastBatch(self)

    def runner(self) -> Runner:
        return Runner(self.sessions["decoder_with_past"], self.network.vocab_size)

    def encode(self, sources: Sequence[Sequence[int]]) -> Array:
        """The encoder's output, padded on the right."""
        return np.asarray(self._encode(sources).numpy())

    def cross_cache(self, sources: Sequence[Sequence[int]]) -> Cache:
        """The cross-attention keys and values of some sources, a row for each."""
        shape, session = self.network.cross_cache, self.sessions["decoder_init"]
        assert shape is not None
        cache = Cache(self.memory, shape, len(sources), max(map(len, sources)))
        binding = session.io_binding()
        binding.bind_ortvalue_input("encoder_hidden_states", self._encode(sources))
        cache.bind(binding.bind_output, "cross", 0, len(sources))
        session.run_with_iobinding(binding)
        return cache

    def _encode(self, sources: Sequence[Sequence[int]]) -> Any:
        ids, mask = pad_right(sources)
        session = self.sessions["encoder"]
        binding = session.io_binding()
        binding.bind_cpu_input("input_ids", ids)
        binding.bind_cpu_input("attention_mask", mask)
        binding.bind_output("last_hidden_state", self.memory.device_type, self.memory.device_id)
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0]
