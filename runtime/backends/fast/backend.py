"""The fast layout's backend: three sessions over caches that stay where the graphs run."""

import threading
from collections.abc import Sequence

from runtime.backends import batching
from runtime.backends.embeddings import read_embeddings
from runtime.backends.fast.batch import FastBatch
from runtime.backends.fast.cpu_runner import CpuRunner
from runtime.backends.fast.kv_cache import KVCache
from runtime.backends.fast.memory import HostMemory, Memory
from runtime.backends.fast.runner import Runner
from runtime.backends.sessions import Cpu, Optimize, Session, Value
from runtime.bundle.folder import Bundle
from runtime.core.arrays import Array, pad_right
from runtime.core.errors import BundleError

_STEP = "decoder_with_past"
# Sessions of one thread pack the weights again, and a larger model's cores seldom wait anyway.
_LARGEST_BY_CORE = 1 << 30


class FastBackend:
    def __init__(self, bundle: Bundle, processor: Cpu, batches: int = 1) -> None:
        self.batches = batches  # how many run side by side
        self.network = network = bundle.manifest.network
        if network.self_cache is None or network.has_encoder != (network.cross_cache is not None):
            raise BundleError(f"The manifest of {bundle.folder} lacks the caches' shapes.")
        self.self_shape = network.self_cache
        self.device = processor.name
        self.drafts = batches == 1 and "draft" in bundle.manifest.graphs.get(processor.provider, {})
        self.sharing = batching.sharing(processor.provider, bundle.manifest.precision)
        self.keeps_apart = self.sharing is batching.NONE
        self._bundle = bundle
        self._processor = processor
        if processor.provider == "cpu" and (table := bundle.manifest.embeddings):
            processor.share(table.name, read_embeddings(bundle))
        self._sessions = {
            name: self._open(name) for name in ("encoder", "decoder_init") * network.has_encoder
        }
        self.memory: Memory = self._prepare()

    def open(self) -> FastBatch:
        return FastBatch(self)

    def by_core(self) -> list["_OneCore"]:
        cores = self._processor.threads
        size = sum(file.size for file in self._bundle.manifest.files.values())
        if cores == 1 or size > _LARGEST_BY_CORE:
            return []
        return [_OneCore(self, self._bundle, cores)] * cores

    def runner(self, graph: str = _STEP) -> Runner:
        return CpuRunner(self._sessions[graph], self.network.vocab_size)

    def encode(self, sources: Sequence[Sequence[int]]) -> Array:
        """The encoder's output, padded on the right."""
        return self._processor.download(self._encode(sources))

    def cross_cache(self, sources: Sequence[Sequence[int]]) -> KVCache:
        """The cross-attention keys and values of some sources, a row for each."""
        shape, session = self.network.cross_cache, self._sessions["decoder_init"]
        assert shape is not None
        cache = KVCache(self.memory, shape, len(sources), max(map(len, sources)))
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
        provider = self._processor.provider
        path = self._bundle.graph(provider, graph)
        return self._processor.open(path, optimization(self._bundle, provider), capture)

    def _encode(self, sources: Sequence[Sequence[int]]) -> Value:
        ids, mask = pad_right(sources)
        session = self._sessions["encoder"]
        return self._processor.call(session, input_ids=ids, attention_mask=mask)[0]


class _OneCore:
    """Sessions that compute on whichever thread calls them, opened when bulk work first comes."""

    device = "cpu"
    drafts = False

    def __init__(self, whole: FastBackend, bundle: Bundle, cores: int) -> None:
        self.keeps_apart = whole.keeps_apart
        self._whole = whole
        self._bundle = bundle
        self._cores = cores
        self._lock = threading.Lock()
        self._backend: FastBackend | None = None

    def open(self) -> FastBatch:
        with self._lock:
            self._backend = self._backend or self._load()
        return self._backend.open()

    def _load(self) -> FastBackend:
        try:
            backend = FastBackend(self._bundle, Cpu(1), self._cores)
            self._bundle.verify()
        except BundleError:  # it was replaced or removed after loading, so only the first will do
            return self._whole
        return backend

    def by_core(self) -> list["_OneCore"]:
        return []


def optimization(bundle: Bundle, provider: str) -> Optimize:
    """The CPU widens fp16 weights, and CUDA rearranges bytes: once, and not at every step."""
    reshaped = ("int8", "int4") if provider == "cuda" else ("int8", "int4", "fp16")
    return "constants" if bundle.manifest.precision in reshaped else "none"
