"""How many bytes a batch needs for its KV caches, and for the logits and attention of a step."""

from typing import NamedTuple

from runtime.backends.batching import INT8_CACHE_NARROW, TOKENS_PER_PASS
from runtime.bundle.manifest import Network
from runtime.core.limits import MAX_LOOKUP_MATCH

_FLOAT = 4
_LEAST_CHUNK = 4  # tokens in a pass
_LARGEST_WORKSPACE = 256 << 20  # for logits, and again for attention; larger passes are no faster
_WORTH_RETURNING = 64 << 20  # of working memory, which ONNX Runtime would otherwise keep


class CacheSize(NamedTuple):
    rows: int
    slots: int
    source_slots: int


class Workspace(NamedTuple):
    """The limits on one step."""

    scored: int  # rows of logits
    pairs: int  # of a token and a slot that it attends to, in one forward pass

    def tokens_per_pass(self, slots: int) -> int:
        return min(self.pairs // slots, TOKENS_PER_PASS)


class Footprint:
    def __init__(self, network: Network, limit: int) -> None:
        """`limit` is the most that the batch may ever claim."""
        own, cross = network.self_cache, network.cross_cache
        assert own is not None
        self._slot_bytes = own.token_bytes
        self._source_slot_bytes = cross.token_bytes if cross else 0
        has_int8 = any(cache.dtype == "int8" for cache in network.caches)
        # Halves of this many tokens must still be wide passes.
        self._least_chunk = 2 * (INT8_CACHE_NARROW + 1) if has_int8 else _LEAST_CHUNK
        # A wide pass copies one layer of an int8 cache, and converts that to floats.
        self._widened = (1 + _FLOAT) / own.layers if has_int8 else 0
        self._encodes_whole = not network.encoder_stages
        # Two stages' hidden states, queries, keys and values, and two copies of the last two.
        self._encoder_bytes = 12 * cross.heads * cross.head_size * _FLOAT if cross else 0
        self._logits_bytes = 2 * network.vocab_size * _FLOAT  # with their softmax
        # Each head has a score, a bias and a copy of either. Each pair has four int64 distances.
        self._pair_bytes = 3 * _FLOAT * (network.attention_heads or own.heads) + 32
        allowance = min(limit // 16, _LARGEST_WORKSPACE)
        self._usual = Workspace(
            min(allowance // self._logits_bytes, TOKENS_PER_PASS), allowance // self._pair_bytes
        )

    def caches(self, size: CacheSize) -> int:
        row = size.slots * self._slot_bytes + size.source_slots * self._source_slot_bytes
        return size.rows * row

    def workspace(self, size: CacheSize, scored: int) -> Workspace:
        """The usual limits, raised to the least that lets the largest request take a step."""
        pairs = self._least_chunk * max(size.slots, size.source_slots)
        if self._encodes_whole:
            pairs = max(pairs, size.source_slots**2)
        usual = self._usual
        return Workspace(max(usual.scored, scored + MAX_LOOKUP_MATCH), max(usual.pairs, pairs))

    def working_memory(self, size: CacheSize, scored: int) -> int:
        workspace = self.workspace(size, scored)
        encoding = size.source_slots * (self._encoder_bytes + self._source_slot_bytes)
        return encoding + int(self._widened * self.caches(size)) + self._step_bytes(*workspace)

    def attention(self, pairs: int) -> int:
        return pairs * self._pair_bytes

    def is_large(self, scored: int, pairs: int) -> bool:
        """Whether a pass leaves so much working memory behind that it should be returned."""
        return self._step_bytes(scored, pairs) > _WORTH_RETURNING

    def _step_bytes(self, scored: int, pairs: int) -> int:
        return scored * self._logits_bytes + self.attention(pairs)
