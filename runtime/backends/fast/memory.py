"""Blocks of KV cache memory, which graphs read and write in place."""

import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from runtime.core.arrays import Array

# NumPy's huge pages are quicker. Above this, a plain mapping takes memory only for slots in use.
_LARGEST_ON_HUGE_PAGES = 32 << 20


class BlockShape(NamedTuple):
    tensors: int  # the keys of the first layer, its values, the keys of the second, ...
    rows: int
    heads: int
    slots: int
    head_size: int


@dataclass(frozen=True, eq=False)
class Block:
    shape: BlockShape
    dtype: np.dtype
    address: int
    storage: Any  # owns the memory

    def address_of(self, tensor: int, row: int) -> int:
        row_bytes = math.prod(self.shape[2:]) * self.dtype.itemsize
        return self.address + (tensor * self.shape.rows + row) * row_bytes


class Move(NamedTuple):
    """Copy some slots of one row to consecutive slots of another, or of the same."""

    row: int
    slots: Sequence[int]
    to_row: int
    to_slot: int = 0


class Memory(Protocol):
    device_type: str
    device_id: int

    def zeros(self, shape: BlockShape, dtype: np.dtype) -> Block: ...

    def copy(self, source: Block, target: Block, moves: Sequence[Move]) -> None: ...

    def read(self, block: Block) -> Array: ...


class HostMemory:
    device_type = "cpu"
    device_id = 0

    def zeros(self, shape: BlockShape, dtype: np.dtype) -> Block:
        size = math.prod(shape) * dtype.itemsize
        if size <= _LARGEST_ON_HUGE_PAGES:
            array = np.zeros(shape, dtype)
        else:
            pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
            array = np.frombuffer(pages, dtype).reshape(shape)
        return Block(shape, dtype, array.ctypes.data, array)

    def copy(self, source: Block, target: Block, moves: Sequence[Move]) -> None:
        for row, slots, to_row, to_slot in moves:
            picked = slice(slots.start, slots.stop) if isinstance(slots, range) else slots
            room = slice(to_slot, to_slot + len(slots))
            target.storage[:, to_row, :, room] = source.storage[:, row][:, :, picked]

    def read(self, block: Block) -> Array:
        return np.asarray(block.storage)
