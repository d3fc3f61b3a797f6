"""The fast layout's backend: three sessions over caches that stay where the graphs run."""

from collections.abc import Sequence
from typing import cast

from runtime.backends.cache import Cache
from runtime.backends.capture import Captures, CapturingRunner
from runtime.backends.cuda import require_cuda
from runtime.backends.device_memory import DeviceMemory
from runtime.backends.fast_batch import FastBatch
from runtime.backends.memory import HostMemory, Memory
from runtime.backends.runner import HostRunner, Runner
from runtime.backends.sessions import Cpu, Gpu, Optimize, Session, Value
from runtime.backends.step import Array, pad_right
from runtime.bundle import Bundle
from runtime.errors import BundleError, DeviceError
from runtime.inputs import warn
from runtime.probe import prove

_STEP = "decoder_with_past"


class FastBackend:
    def __init__(self, bundle: Bundle, processor: Cpu) -> None:
        self.network = network = bundle.manifest.network
        if network.self_cache is None or network.has_encoder != (network.cross_cache is not None):
            raise BundleError(f"The manifest of {bundle.folder} lacks the caches' shapes.")
        self.self_shape = network.self_cache
        self.device = processor.name
        self.drafts = "draft" in bundle.manifest.graphs.get(processor.provider, {})
        self._bundle = bundle
        self._processor = processor
        self._sessions = {
            name: self._open(name) for name in ("encoder", "decoder_init") * network.has_encoder
        }
        self.memory: Memory = self._prepare()

    def open(self) -> FastBatch:
        return FastBatch(self)

    def runner(self, graph: str = _STEP) -> Runner:
        return HostRunner(self._sessions[graph], self.network.vocab_size)

    def encode(self, sources: Sequence[Sequence[int]]) -> Array:
        """The encoder's output, padded on the right."""
        return self._processor.download(self._encode(sources))

    def cross_cache(self, sources: Sequence[Sequence[int]]) -> Cache:
        """The cross-attention keys and values of some sources, a row for each."""
        shape, session = self.network.cross_cache, self._sessions["decoder_init"]
        assert shape is not None
        cache = Cache(self.memory, shape, len(sources), max(map(len, sources)))
        binding = self._processor.bind(session, {"encoder_hidden_states": self._encode(sources)})
        cache.bind(binding.bind_output, "cross", 0, len(sources))
        self._processor.run(session, binding)
        return cache

    def _prepare(self) -> Memory:
        """Open the step's sessions, and say where caches live."""
        for name in [_STEP] + ["draft"] * self.drafts:
            self._sessions[name] = self._open(name)
        return HostMemory()

    def _open(self, graph: str, capture: bool = False) -> Session:
        processor = self._processor
        # The CPU's graphs widen any fp16 weights, which must be done once and not at every step.
        widens = processor.provider == "cpu" and self._bundle.manifest.precision != "fp32"
        optimize: Optimize = "constants" if widens else "none"
        return processor.open(self._bundle.graph(processor.provider, graph), optimize, capture)

    def _encode(self, sources: Sequence[Sequence[int]]) -> Value:
        ids, mask = pad_right(sources)
        return self._processor.call(self._sessions["encoder"], input_ids=ids, attention_mask=mask)[
            0
        ]


class GpuBackend(FastBackend):
    """Proves itself as it loads: first with plain steps, then through capture and replay."""

    def __init__(self, bundle: Bundle, gpu: Gpu) -> None:
        super().__init__(bundle, gpu)
        probe = bundle.manifest.probe
        try:
            self.captures = Captures(self._open(_STEP, capture=True), enabled=False)
            prove(self, probe)
            self.captures.enabled = True
            prove(self, probe)
        except DeviceError as error:
            vars(self).pop("captures", None)  # its weights leave the device before the next come
            reason = str(error)
        else:
            return
        self.captures = Captures(self._open(_STEP), enabled=False)
        prove(self, probe)
        warn(f"Decoding without CUDA graphs, which is slower. With them: {reason}")

    def runner(self, graph: str = _STEP) -> Runner:
        return CapturingRunner(
            self.captures, cast(DeviceMemory, self.memory), self.network.vocab_size
        )

    def _prepare(self) -> Memory:
        return DeviceMemory(self._bundle, cast(Gpu, self._processor))


def load_fast(bundle: Bundle, kind: str, device_id: int, threads: int) -> FastBackend:
    if kind == "cpu":
        return FastBackend(bundle, Cpu(threads))
    require_cuda(device_id)
    return GpuBackend(bundle, Gpu(device_id))
