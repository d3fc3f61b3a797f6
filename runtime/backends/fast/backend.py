"""The fast layout's backend: its sessions, its memory budget and its prefix cache."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from runtime.backends.batching import batch_invariance
from runtime.backends.device import Device, Optimize, Session
from runtime.backends.fast.batch import FastBatch
from runtime.backends.fast.capacity import Capacity
from runtime.backends.fast.encoder import Encoder
from runtime.backends.fast.memory import Memory
from runtime.backends.fast.prefill import Prefill
from runtime.backends.fast.prefix_cache import PrefixCache
from runtime.backends.fast.rows import Rows
from runtime.backends.fast.runner import Feed, RowRange, Runner, step_inputs
from runtime.bundle.folder import Bundle
from runtime.bundle.ports import ALIGNMENT
from runtime.core.arrays import Array
from runtime.core.budget import MemoryBudget
from runtime.core.errors import BundleError
from runtime.core.request import Request


class FastBackend(ABC):
    """What the CPU and CUDA have in common."""

    has_draft_model = gains_from_lookup = False
    replicas = 1
    prefers_fixed_shapes: bool  # caches that stay put are worth more than caches that fit
    free_padding: float

    def __init__(
        self,
        bundle: Bundle,
        device: Device,
        memory: Memory,
        budget: MemoryBudget,
        prefix_cache: PrefixCache | None,
    ) -> None:
        network = bundle.manifest.network
        if device.provider == "cuda":
            network = network.with_float_caches()
        self.network = network
        if network.self_cache is None or network.has_encoder != (network.cross_cache is not None):
            raise BundleError(f"The manifest of {bundle.folder} lacks the KV caches' shapes.")
        self.device = device.name
        self._device = device  # which owns the weights that sessions share
        self.vocab_size = network.vocab_size
        self.invariance = batch_invariance(device.provider, bundle.manifest.precision, network)
        self.memory = memory
        self.budget = budget
        self.prefix_cache = prefix_cache
        self.encoder = None
        if network.has_encoder:
            level = optimization(bundle, device.provider)
            sessions = [
                device.open(bundle.graph(device.provider, name), level)
                for name in ("encoder", "decoder_init")
            ]
            self.encoder = Encoder(network, device, memory, sessions)

    def open(self, share: float | None = None) -> FastBatch:
        rows = Rows(self.network, self.memory, self._capacity(share), *self._runners())
        prefix_cache = None if share is None else self.prefix_cache
        is_replica = self.replicas > 1 and share == 1 / self.replicas
        prefill = Prefill(
            rows, self.encoder, prefix_cache, self.invariance, self.free_padding, is_replica
        )
        return FastBatch(
            rows, prefill, self.invariance, self.free_padding, self._shrink_arenas, self._align
        )

    def check_fits(self, request: Request, share: float = 1, worst_case: bool = False) -> None:
        self._capacity(share).check_fits(request, worst_case)

    def own_core(self) -> AbstractContextManager[None]:
        return nullcontext()

    def expire(self, seconds: float) -> None:
        if self.prefix_cache is not None:
            self.prefix_cache.expire(seconds)

    def encode(self, requests: Sequence[Request]) -> Array:
        """The encoder's hidden states, padded on the right."""
        assert self.encoder is not None
        return self.encoder.encode(requests)

    @abstractmethod
    def _runners(self) -> tuple[Runner, Runner | None]:
        """New runners for one batch: the model's, and the draft model's if there is one."""

    @abstractmethod
    def _shrink_arenas(self) -> None: ...

    @abstractmethod
    def _plain_decoder(self) -> tuple[Session, Any]:
        """The session of decoder-with-past, and the run options for a pass of any shape."""

    def _align(self, feed: Feed, row: RowRange) -> Array:
        (session, options), device = self._plain_decoder(), self._device
        inputs = step_inputs([feed], row, len(feed.nodes), row.self_kv.slots)
        inputs["aligned_rows"] = np.array([0])
        binding = device.bind(session, inputs)
        binding.bind_output(ALIGNMENT, device.device_type, device.device_id)
        row.bind(binding)
        device.run(session, binding, options)
        return device.download(binding.get_outputs()[0])[0, :, :, : feed.source_length]

    def _capacity(self, share: float | None) -> Capacity:
        return Capacity(self.network, self.budget.open(share), self.prefers_fixed_shapes)


def optimization(bundle: Bundle, provider: str) -> Optimize:
    """Constant folding widens fp16 weights for the CPU, and rearranges integer ones for CUDA."""
    reshaped = ("int8", "int4") if provider == "cuda" else ("int8", "int4", "fp16")
    return "constants" if bundle.manifest.precision in reshaped else "none"
