"""The prefix cache: keys and values of earlier requests, for later ones that begin alike.

Tokens are matched in blocks. A block's key is a hash of its tokens and of all those before them.
"""

import hashlib
import threading
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from time import monotonic

from runtime.backends.fast.kv_cache import KVCache
from runtime.backends.fast.memory import Memory, Move
from runtime.core.budget import MemoryBudget

BLOCK_TOKENS = 16
_LEAST_ROOM = 256 << 20  # or a sixteenth of the budget, if that is more

Key = bytes


def block_keys(tokens: Sequence[int]) -> list[Key]:
    """One for each whole block."""
    keys, digest = [], hashlib.sha256(b"prompt")
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        digest.update(array("q", tokens[end - BLOCK_TOKENS : end]))
        keys.append(digest.digest())
    return keys


def source_key(tokens: Sequence[int]) -> Key:
    """An encoder's output depends on all of its input, so a source is a single block."""
    return hashlib.sha256(b"source" + array("q", tokens).tobytes()).digest()


@dataclass(eq=False)
class _Segment:
    """Consecutive blocks that were stored together, and are evicted together."""

    keys: Sequence[Key]
    cache: KVCache
    start: int  # the position of its first token
    used: float = field(default_factory=monotonic)

    @property
    def size(self) -> int:
        return self.cache.slots * self.cache.shape.token_bytes


class PrefixCache:
    """It uses only what running requests leave of the budget, and evicts the least recent first."""

    def __init__(self, memory: Memory, budget: MemoryBudget) -> None:
        self.size = 0
        self._memory = memory
        self._most = max(_LEAST_ROOM, budget.size // 16)
        self._room = min(self._most, budget.usable)
        self._lock = threading.Lock()
        self._by_key: dict[Key, _Segment] = {}
        self._segments: OrderedDict[_Segment, None] = OrderedDict()  # the least recent first
        budget.on_claim = self._set_room

    def count(self, keys: Sequence[Key]) -> int:
        """How many of the first of these blocks are here."""
        with self._lock:
            return len(self._find(keys))

    def load(self, keys: Sequence[Key], block_tokens: int, cache: KVCache, row: int) -> int:
        """Copy the first of these blocks, as far as they are here. Returns how many tokens."""
        with self._lock:
            found = self._find(keys)
        position = 0
        for segment, blocks in groupby(found):
            first, count = position - segment.start, block_tokens * len(list(blocks))
            cache.copy([Move(0, range(first, first + count), row, position)], segment.cache)
            position += count
        return position

    def store(self, keys: Sequence[Key], slots: Sequence[int], cache: KVCache, row: int) -> None:
        """Keep those blocks that are new and fit. `slots` has the slot of each of their tokens."""
        block_tokens = len(slots) // len(keys)
        block_bytes = block_tokens * cache.shape.token_bytes
        with self._lock:
            found = self._find(keys)
            room = self._room - sum(segment.size for segment in set(found))
            fitting = keys[len(found) :][: room // block_bytes]
            new = list(takewhile(lambda key: key not in self._by_key, fitting))
            if not new:
                return
            self._evict_down_to(self._room - len(new) * block_bytes)
            start, count = len(found) * block_tokens, len(new) * block_tokens
            segment = _Segment(new, KVCache(self._memory, cache.shape, 1, count), start)
            segment.cache.copy([Move(row, slots[start : start + count], 0)], cache)
            self._by_key |= dict.fromkeys(new, segment)
            self._segments[segment] = None
            self.size += segment.size
            self._find(keys)

    def expire(self, seconds: float) -> None:
        with self._lock:
            for segment in [x for x in self._segments if monotonic() - x.used >= seconds]:
                self._evict(segment)

    def _find(self, keys: Sequence[Key]) -> list[_Segment]:
        """The segment of each block, up to the first that is missing. They count as used."""
        found = [self._by_key[key] for key in takewhile(self._by_key.__contains__, keys)]
        # A block is of no use without those before it, so the last must be the first to go.
        for segment in dict.fromkeys(reversed(found)):
            segment.used = monotonic()
            self._segments.move_to_end(segment)
        return found

    def _set_room(self, unclaimed: int) -> None:
        with self._lock:
            self._room = min(self._most, unclaimed)
            self._evict_down_to(self._room)

    def _evict_down_to(self, size: int) -> None:
        while self.size > size:
            self._evict(next(iter(self._segments)))

    def _evict(self, segment: _Segment) -> None:
        del self._segments[segment]
        for key in segment.keys:
            del self._by_key[key]
        self.size -= segment.size
