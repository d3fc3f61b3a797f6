"""The keys and values of a batch: one row per request, resized as requests come and go."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from runtime.backends.fast.memory import Block, BlockShape, Memory, Move
from runtime.bundle.manifest import CacheShape


def cache_names(prefix: str, layers: int) -> list[str]:
    """The graphs' names for a cache's planes, in order."""
    return [f"{prefix}.{layer}.{part}" for layer in range(layers) for part in ("key", "value")]


def power_of_two(count: int) -> int:
    """The smallest that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


class KVCache:
    def __init__(self, memory: Memory, shape: CacheShape, rows: int, slots: int) -> None:
        self._memory = memory
        self.layers = shape.layers
        self.slot_bytes = shape.token_bytes
        self.block: Block = memory.zeros(
            BlockShape(2 * shape.layers, rows, shape.heads, slots, shape.head_size)
        )

    @property
    def rows(self) -> int:
        return self.block.shape.rows

    @property
    def slots(self) -> int:
        return self.block.shape.slots

    def resize(self, rows: int, slots: int, lengths: Sequence[int]) -> None:
        """Change the capacity, keeping the first `lengths[i]` slots of row i."""
        if (rows, slots) != (self.rows, self.slots):
            self.renew(lengths, self.block.shape._replace(rows=rows, slots=slots))

    def renew(self, lengths: Sequence[int], shape: BlockShape | None = None) -> None:
        """Move to a block that holds nothing else."""
        new = self._memory.zeros(shape or self.block.shape)
        kept = [Move(row, range(length), row) for row, length in enumerate(lengths) if length]
        self._memory.copy(self.block, new, kept)
        self.block = new

    def copy(self, moves: Sequence[Move], source: "KVCache | None" = None) -> None:
        self._memory.copy((source or self).block, self.block, moves)

    def bind(self, bind: Any, prefix: str, first_row: int, rows: int) -> None:
        """Hand some rows to an `IOBinding`'s `bind_input` or `bind_output`, with no copy."""
        memory, shape = self._memory, (rows, *self.block.shape[2:])
        for plane, name in enumerate(cache_names(prefix, self.layers)):
            address = self.block.address_of(plane, first_row)
            bind(name, memory.device_type, memory.device_id, np.float32, shape, address)
