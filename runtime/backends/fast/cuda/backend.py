"""The fast layout's backend on a GPU."""

from typing import Any

from runtime.backends.batching import FREE_PADDING
from runtime.backends.device import Session
from runtime.backends.fast.backend import FastBackend, optimization
from runtime.backends.fast.cuda.gpu import Gpu
from runtime.backends.fast.cuda.memory import DeviceMemory
from runtime.backends.fast.cuda.runner import UNCAPTURED, Captures, CudaRunner, run_options
from runtime.backends.fast.prefix_cache import PrefixCache
from runtime.backends.fast.runner import Runner
from runtime.bundle.folder import Bundle
from runtime.bundle.probe import prove
from runtime.core.budget import MemoryBudget
from runtime.core.errors import DeviceError, warn
from runtime.core.optimizations import Optimizations


class CudaBackend(FastBackend):
    """Proves itself as it loads: first with plain steps, then through capture and replay."""

    memory: DeviceMemory
    prefers_fixed_shapes = True  # a captured graph holds the caches' addresses
    free_padding = FREE_PADDING

    def __init__(
        self, bundle: Bundle, gpu: Gpu, budget: MemoryBudget, optimizations: Optimizations
    ) -> None:
        memory = DeviceMemory(bundle, gpu)
        prefix_cache = PrefixCache(memory, budget) if optimizations.prefix_cache else None
        super().__init__(bundle, gpu, memory, budget, prefix_cache)
        decoder, level = bundle.graph("cuda", "decoder_with_past"), optimization(bundle, "cuda")
        probe = bundle.manifest.probe
        try:
            self.captures = Captures(gpu.open(decoder, level, capture=True), enabled=False)
            prove(self, probe)
            self.captures.enabled = optimizations.cuda_graphs
            prove(self, probe)
        except DeviceError as error:
            vars(self).pop("captures", None)  # its weights leave the device before the next come
            reason = str(error)
        else:
            return
        self.captures = Captures(gpu.open(decoder, level), enabled=False)
        prove(self, probe)
        warn(f"Decoding without CUDA graphs, which is slower. With them: {reason}")

    def _runners(self) -> tuple[Runner, None]:
        return CudaRunner(self.captures, self.memory, self.vocab_size), None

    def _plain_decoder(self) -> tuple[Session, Any]:
        return self.captures.session, run_options(UNCAPTURED)

    def _shrink_arenas(self) -> None:
        """They stay, since captured graphs hold addresses inside them."""
