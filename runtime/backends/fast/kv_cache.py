"""The KV cache: each layer's keys and values, with a row for each request and a slot per token."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from runtime.backends.fast.memory import Block, BlockShape, Memory, Move
from runtime.bundle.manifest import CacheShape
from runtime.core.arrays import Array


def cache_names(prefix: str, layers: int) -> list[str]:
    """The graphs' names for a cache's tensors, in order."""
    return [f"{prefix}.{layer}.{part}" for layer in range(layers) for part in ("key", "value")]


def power_of_two(count: int) -> int:
    """The smallest that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


class KVCache:
    def __init__(self, memory: Memory, shape: CacheShape, rows: int = 0, slots: int = 0) -> None:
        self.shape = shape
        self._memory = memory
        self._dtype = np.dtype(shape.dtype)
        self._block = self._allocate(rows, slots)
        self.rows, self.slots = rows, slots

    def resize(self, rows: int, slots: int, lengths: Sequence[int]) -> None:
        """Move to new memory, which holds nothing but the first `lengths[i]` slots of row i."""
        new = self._allocate(rows, slots)
        kept = [Move(row, range(length), row) for row, length in enumerate(lengths)]
        self._copy(self._block, new, kept)
        self._block, self.rows, self.slots = new, rows, slots

    def renew(self, lengths: Sequence[int]) -> None:
        if not any(lengths):  # a lone request's cache may be too large to hold twice
            self._block = self._allocate(0, 0)
        self.resize(self.rows, self.slots, lengths)

    def copy(self, moves: Sequence[Move], source: "KVCache | None" = None) -> None:
        self._copy((source or self)._block, self._block, moves)

    def read(self, prefix: str, row: int, length: int) -> dict[str, Array]:
        """Copies of a row's tensors on the host, each [heads, tokens, head size]."""
        tensors = self._memory.read(self._block)[:, row, :, :length].copy()
        return dict(zip(cache_names(prefix, self.shape.layers), tensors, strict=True))

    def bind(self, bind: Any, prefix: str, first_row: int, rows: int) -> None:
        """Hand some rows to an `IOBinding`'s `bind_input` or `bind_output`, with no copy."""
        memory, shape = self._memory, (rows, *self._block.shape[2:])
        for tensor, name in enumerate(cache_names(prefix, self.shape.layers)):
            address = self._block.address_of(tensor, first_row)
            bind(name, memory.device_type, memory.device_id, self._dtype, shape, address)

    def _allocate(self, rows: int, slots: int) -> Block:
        layers, heads, head_size = self.shape.layers, self.shape.heads, self.shape.head_size
        shape = BlockShape(2 * layers, rows, heads, slots, head_size)
        return (
            self._memory.zeros(shape, self._dtype) if rows else Block(shape, self._dtype, 0, None)
        )

    def _copy(self, source: Block, target: Block, moves: Sequence[Move]) -> None:
        if moves := [move for move in moves if move.slots]:
            self._memory.copy(source, target, moves)
