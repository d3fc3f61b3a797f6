"""Which token of a request's tree sits in which slot of its KV cache row."""

from collections.abc import Sequence

import numpy as np

from runtime.core.arrays import Array
from runtime.core.tree import Node

HIDDEN = -1  # any negative distance hides a slot from a token


class Slots:
    """A request's beams and proposals share one row. Each token sees only its ancestors' slots.

    A token whose slot equals its position has every earlier slot as an ancestor. Only the others
    need their path stored, as a bit per slot.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._slot_of: dict[Node, int] = {}
        self._paths: list[int] = []
        self._positions: list[int] = []

    def __len__(self) -> int:
        return len(self.nodes)

    def missing(self, asked: Sequence[Node]) -> tuple[list[Node], int]:
        """The nodes to compute so as to score `asked`, and the set of slots that they rest on."""
        new: dict[Node, None] = {}
        needed = 0
        for node in asked:
            chain, parent = [node], node.parent
            while parent is not None and parent not in new:
                slot = self._slot_of.get(parent)
                if slot is not None:
                    needed |= self._path(slot)
                    break
                chain.append(parent)
                parent = parent.parent
            for link in reversed(chain):
                new[link] = None
        return list(new), needed

    def append(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            slot, path = len(self.nodes), 0
            if slot != node.position:
                path = 1 << slot
                if node.parent is not None:
                    path |= self._path(self._slot_of[node.parent])
            self.nodes.append(node)
            self._slot_of[node] = slot
            self._paths.append(path)
            self._positions.append(node.position)

    def truncate(self, length: int) -> None:
        if length < len(self.nodes):
            for node in self.nodes[length:]:
                self._slot_of.pop(node, None)
            del self.nodes[length:], self._paths[length:], self._positions[length:]

    def retain(self, needed: int) -> tuple[int, list[int]] | None:
        """Drop unneeded slots. If others must close up, say where they go and where they were."""
        self.truncate(needed.bit_length())
        live = needed.bit_count()
        if len(self.nodes) - live <= 16 + live // 8:  # a few gaps cost less than moving the rest
            return None
        first_gap = (~needed & (needed + 1)).bit_length() - 1
        moved = [slot for slot in range(first_gap, len(self.nodes)) if needed >> slot & 1]
        nodes = [self.nodes[slot] for slot in moved]
        self.truncate(first_gap)
        self.append(nodes)
        return first_gap, moved

    def longest_sequence(self, filled: int) -> Sequence[int]:
        """The slots of the longest sequence that the first `filled` slots hold, in order."""
        last = max(range(filled), key=self._positions.__getitem__)
        if not (path := self._paths[last]):
            return range(last + 1)
        return [slot for slot in range(last + 1) if path >> slot & 1]

    def is_chain(self) -> bool:
        """Whether each slot is an ancestor of the next."""
        return not self._paths[-1]

    def distances(self, start: int) -> Array:
        """For each token from slot `start` on, how far back each slot is, or `HIDDEN`."""
        length = len(self.nodes)
        size = (length + 7) // 8
        bits = b"".join(self._path(slot).to_bytes(size, "little") for slot in range(start, length))
        packed = np.frombuffer(bits, np.uint8).reshape(-1, size)
        visible = np.unpackbits(packed, axis=1, count=length, bitorder="little")
        positions = np.array(self._positions, np.int32)
        return np.where(visible, positions[start:, None] - positions, HIDDEN)

    def _path(self, slot: int) -> int:
        return self._paths[slot] or (2 << slot) - 1
