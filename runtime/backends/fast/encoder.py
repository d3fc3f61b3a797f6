"""The encoder and decoder-init graphs, which turn a source into its cross-attention KV cache."""

from collections.abc import Generator, Iterator, Mapping, Sequence

import numpy as np

from runtime.backends.batching import chunks
from runtime.backends.device import Device, Session, Value
from runtime.backends.encoder_inputs import encoder_inputs
from runtime.backends.fast.kv_cache import KVCache
from runtime.backends.fast.memory import Memory
from runtime.bundle.manifest import Network
from runtime.core.arrays import Array
from runtime.core.request import Request


class Encoder:
    def __init__(
        self, network: Network, device: Device, memory: Memory, sessions: Sequence[Session]
    ) -> None:
        assert network.cross_cache is not None
        self.sessions = sessions
        self.stages = network.encoder_stages
        self._encoder, self._decoder_init = sessions
        self._shape = network.cross_cache
        self._device = device
        self._memory = memory

    def encode(self, requests: Sequence[Request]) -> Array:
        """The hidden states, padded on the right."""
        return self._device.download(self._run(requests))

    def encode_into(self, requests: Sequence[Request], cache: KVCache, first_row: int) -> None:
        """Fill some rows of a cache that has as many slots as the longest source has tokens."""
        self._project(self._run(requests), cache, first_row, len(requests))

    def new_cache(self, rows: int, slots: int) -> KVCache:
        return KVCache(self._memory, self._shape, rows, slots)

    def encode_in_chunks(self, request: Request, size: int) -> Iterator[KVCache | None]:
        """Yields after each forward pass. The last passes give the cache, in order."""
        hidden = yield from self._run_stages(request, size)
        for chunk in chunks(request.source_length, size):
            cache = self.new_cache(1, chunk.stop - chunk.start)
            self._project(hidden[:, chunk], cache, 0, 1)
            yield cache

    def encode_by_stages(self, request: Request, size: int) -> Array:
        """`encode` for one request, by the route that long sources take. For parity."""
        passes = self._run_stages(request, size)
        try:
            while True:
                next(passes)
        except StopIteration as end:
            return np.asarray(end.value)

    def _run_stages(self, request: Request, size: int) -> Generator[None, None, Array]:
        """The hidden states, one layer and `size` tokens at a time.

        Each token attends to all the others, so a layer is finished before the next begins.
        """
        inputs: dict[str, Array | Value] = {**encoder_inputs([request])}
        for stage in range(self.stages):
            flags = {f"run_stage.{other}": other == stage for other in range(self.stages)}
            inputs |= {name: np.array(flag) for name, flag in (flags | {"whole": False}).items()}
            state = None
            for chunk in chunks(request.source_length, size):
                inputs["chunk_start"] = np.array([chunk.start])
                inputs["chunk_end"] = np.array([chunk.stop])
                part = self._device.download(self._call_encoder(inputs))
                if state is None:
                    state = np.empty((1, request.source_length, part.shape[2]), np.float32)
                state[:, chunk] = part
                yield None
            assert state is not None
            inputs["state"] = self._device.put(state)
        assert state is not None
        return state

    def _run(self, requests: Sequence[Request]) -> Value:
        return self._call_encoder(encoder_inputs(requests))

    def _call_encoder(self, inputs: Mapping[str, Array | Value]) -> Value:
        return self._device.call(self._encoder, **inputs)[0]

    def _project(self, hidden: Array | Value, cache: KVCache, first_row: int, rows: int) -> None:
        binding = self._device.bind(self._decoder_init, {"encoder_hidden_states": hidden})
        cache.bind(binding.bind_output, "cross", first_row, rows)
        self._device.run(self._decoder_init, binding)
