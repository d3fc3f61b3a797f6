"""The fast layout's backend on the CPU."""

from contextlib import AbstractContextManager

from runtime.backends.device import Cpu, Session, shrink_arena
from runtime.backends.embeddings import read_embeddings
from runtime.backends.fast.backend import FastBackend, optimization
from runtime.backends.fast.cpu_runner import CpuRunner
from runtime.backends.fast.memory import HostMemory
from runtime.backends.fast.prefix_cache import PrefixCache
from runtime.backends.fast.runner import Runner
from runtime.backends.thread_pools import ThreadPools
from runtime.bundle.folder import Bundle
from runtime.core.budget import MemoryBudget
from runtime.core.limits import MAX_LOOKUP_MATCH
from runtime.core.optimizations import Optimizations


class CpuBackend(FastBackend):
    prefers_fixed_shapes = False
    free_padding = 0  # it costs as much as any token

    def __init__(
        self, bundle: Bundle, threads: int, budget: MemoryBudget, optimizations: Optimizations
    ) -> None:
        manifest, memory = bundle.manifest, HostMemory()
        shared = {manifest.embeddings.name: read_embeddings(bundle)} if manifest.embeddings else {}
        cpu = Cpu(threads, bundle.weight_files(), shared)
        prefix_cache = PrefixCache(memory, budget) if optimizations.prefix_cache else None
        super().__init__(bundle, cpu, memory, budget, prefix_cache)
        self.replicas = threads
        self.has_draft_model = "draft" in manifest.graphs["cpu"]
        # An int8 token must get the same bits with proposals behind it as alone.
        is_safe = self.invariance.may_share_a_pass(1, MAX_LOOKUP_MATCH)
        is_quantized = manifest.precision in ("int8", "int4")
        self.gains_from_lookup = self.has_draft_model or (is_quantized and is_safe)
        self._optimizations = optimizations
        self._decoders = [
            cpu.open(bundle.graph("cpu", name), optimization(bundle, "cpu"))
            for name in ["decoder_with_past"] + ["draft"] * self.has_draft_model
        ]
        encoders = self.encoder.sessions if self.encoder else ()
        self._sessions = [*self._decoders, *encoders]
        self._pools = ThreadPools([self._decoders[0], *encoders], threads)

    def own_core(self) -> AbstractContextManager[None]:
        return self._pools.own_core()

    def _runners(self) -> tuple[Runner, Runner | None]:
        model, *drafts = (
            CpuRunner(session, self.vocab_size, self._optimizations) for session in self._decoders
        )
        return model, next(iter(drafts), None)

    def _plain_decoder(self) -> tuple[Session, None]:
        return self._decoders[0], None

    def _shrink_arenas(self) -> None:
        for session in self._sessions:
            shrink_arena(session)
