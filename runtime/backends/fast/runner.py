"""One run of the fast layout's decoder-with-past graph, over some rows of the caches."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from runtime.backends.fast.kv_cache import KVCache
from runtime.backends.fast.lookahead import Follow
from runtime.backends.fast.slots import HIDDEN, Slots
from runtime.core.arrays import Array
from runtime.core.scores import CANDIDATES, Scores
from runtime.core.tree import Node


class Feed(NamedTuple):
    """The tokens that one row takes in one run."""

    slots: Slots
    start: int  # their first slot
    nodes: Sequence[Node]
    scored: Sequence[int]  # which of them need scores
    source_length: int
    argmax_only: bool
    follow: Follow | None = None  # lets a runner add more slots, and give their scores too


class RowRange(NamedTuple):
    """The rows that a run reads and writes."""

    own: KVCache
    cross: KVCache | None
    first_row: int
    rows: int
    is_whole_batch: bool

    @property
    def blocks(self) -> tuple[object, object]:
        """A binding holds for as long as these stay the same."""
        return self.own.block, self.cross and self.cross.block

    def bind(self, binding: Any) -> None:
        # With input and output on one buffer, attention appends in place.
        self.own.bind(binding.bind_input, "past", self.first_row, self.rows)
        self.own.bind(binding.bind_output, "present", self.first_row, self.rows)
        if self.cross is not None:
            self.cross.bind(binding.bind_input, "cross", self.first_row, self.rows)


def step_inputs(
    feeds: Sequence[Feed], window: RowRange, width: int, slots: int
) -> dict[str, Array]:
    """The graph's inputs, padded to the window's rows, `width` tokens and `slots` slots."""
    padding = [0] * width
    idle = window.rows - len(feeds)
    tokens, positions, starts, counts, scored = [], [], [], [], []
    for row, feed in enumerate(feeds):
        count = len(feed.nodes)
        tokens.append([node.token for node in feed.nodes] + padding[count:])
        positions.append([node.position for node in feed.nodes] + padding[count:])
        starts.append(feed.start)
        counts.append(count)
        scored += [row * width + index for index in feed.scored]
    inputs = {
        "input_ids": np.array(tokens + [padding] * idle, np.int64),
        "position_ids": np.array(positions + [padding] * idle, np.int64),
        "past_lengths": np.array(starts + [0] * idle, np.int64),
        "new_lengths": np.array(counts + [0] * idle, np.int64),
        "scored": np.array(scored or [0], np.int64),
    }
    # In a plain sequence, a slot's position is its index.
    distances = inputs["position_ids"][:, :, None] - np.arange(slots)
    for row, feed in enumerate(feeds):
        if not feed.slots.is_chain():
            distances[row, : counts[row]] = HIDDEN
            distances[row, : counts[row], : len(feed.slots)] = feed.slots.distances(starts[row])
    inputs["distances"] = distances
    if window.cross is not None:
        mask = inputs["source_mask"] = np.zeros((window.rows, window.cross.slots), np.int64)
        for row, length in enumerate([feed.source_length for feed in feeds] + [1] * idle):
            mask[row, :length] = 1
    return inputs


def step_outputs(count: int, vocab_size: int) -> dict[str, tuple[tuple[int, ...], type]]:
    """The shape and type of each output other than the cache, for `count` scored tokens."""
    top = min(CANDIDATES, vocab_size)
    return {
        "top_ids": ((count, top), np.int64),
        "top_logits": ((count, top), np.float32),
        "log_sum_exp": ((count,), np.float32),
        "logits": ((count, vocab_size), np.float32),
    }


class Runner(Protocol):
    keeps_capacity: bool  # whether caches that stay put are worth more than caches that fit

    def padded(self, width: int) -> int:
        """How many slots a run may write in each row, to add `width` tokens."""

    def run(self, feeds: Sequence[Feed], window: RowRange) -> list[Scores]: ...

    def forget(self) -> None:
        """Let go of the caches."""
