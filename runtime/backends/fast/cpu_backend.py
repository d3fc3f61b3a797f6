"""The fast layout's backend on the CPU, and its single-threaded replicas."""

import threading
from collections.abc import Sequence

from runtime.backends.device import Cpu, shrink_arena
from runtime.backends.embeddings import read_embeddings
from runtime.backends.fast.backend import FastBackend, optimization
from runtime.backends.fast.batch import FastBatch
from runtime.backends.fast.cpu_runner import CpuRunner
from runtime.backends.fast.memory import HostMemory
from runtime.backends.fast.prefix_cache import PrefixCache
from runtime.backends.fast.runner import Runner
from runtime.bundle.folder import Bundle
from runtime.core.arrays import Array
from runtime.core.budget import MemoryBudget
from runtime.core.errors import BundleError
from runtime.core.optimizations import Optimizations
from runtime.core.step import Backend

# Replicas hold a second copy of the weights, and a larger model's cores seldom wait anyway.
_LARGEST_REPLICATED = 1 << 30


class CpuBackend(FastBackend):
    prefers_fixed_shapes = False
    free_padding = 0  # it costs as much as any token

    def __init__(
        self,
        bundle: Bundle,
        threads: int,
        budget: MemoryBudget,
        optimizations: Optimizations,
        original: "CpuBackend | None" = None,
    ) -> None:
        """A replica shares the embeddings and the prefix cache of its `original`."""
        memory, table = HostMemory(), bundle.manifest.embeddings
        if original is not None:
            shared, prefix_cache = original._shared, original.prefix_cache
        else:
            shared = {table.name: read_embeddings(bundle)} if table else {}
            prefix_cache = PrefixCache(memory, budget) if optimizations.prefix_cache else None
        self._shared: dict[str, Array] = shared
        self._bundle = bundle
        self._optimizations = optimizations
        self._cpu = cpu = Cpu(threads, bundle.weight_files(), shared)
        super().__init__(bundle, cpu, memory, budget, prefix_cache)
        self.has_draft_model = original is None and "draft" in bundle.manifest.graphs["cpu"]
        self._decoders = [
            cpu.open(bundle.graph("cpu", name), optimization(bundle, "cpu"))
            for name in ["decoder_with_past"] + ["draft"] * self.has_draft_model
        ]

    def replicas(self) -> Sequence[Backend]:
        cores = self._cpu.threads
        if cores == 1 or self._bundle.size > _LARGEST_REPLICATED:
            return []
        return [_Replica(self)] * cores

    def load_replica(self) -> "CpuBackend":
        try:
            with self._bundle.verified():
                return CpuBackend(self._bundle, 1, self.budget, self._optimizations, self)
        except BundleError:  # the files have changed since loading, so only these sessions will do
            return self

    def _runners(self) -> tuple[Runner, Runner | None]:
        model, *drafts = (
            CpuRunner(session, self.vocab_size, self._optimizations) for session in self._decoders
        )
        return model, next(iter(drafts), None)

    def _shrink_arenas(self) -> None:
        for session in (*self._decoders, *(self.encoder.sessions if self.encoder else ())):
            shrink_arena(session)


class _Replica:
    """Sessions that compute on whichever thread calls them. They open when bulk work comes."""

    has_draft_model = False

    def __init__(self, original: CpuBackend) -> None:
        self.device = original.device
        self.vocab_size = original.vocab_size
        self.invariance = original.invariance
        self.check_fits = original.check_fits
        self.expire = original.expire
        self._original = original
        self._lock = threading.Lock()
        self._loaded: CpuBackend | None = None

    def open(self, share: float | None = None) -> FastBatch:
        with self._lock:
            self._loaded = self._loaded or self._original.load_replica()
        return self._loaded.open(share)

    def replicas(self) -> Sequence[Backend]:
        return []
