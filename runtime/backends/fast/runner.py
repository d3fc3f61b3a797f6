"""One forward pass of the fast layout's decoder-with-past graph, over some rows of the caches."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from runtime.backends.fast.kv_cache import KVCache
from runtime.backends.fast.slots import HIDDEN, Slots
from runtime.core.arrays import Array
from runtime.core.scores import CANDIDATES, Scores
from runtime.core.tree import Node


class Feed(NamedTuple):
    """The tokens that one row takes in one pass."""

    slots: Slots
    start: int  # their first slot
    nodes: Sequence[Node]
    scored: Sequence[int]  # which of them need scores
    source_length: int
    shortlist: bool  # whether its best few tokens are enough


class RowRange(NamedTuple):
    """The rows that a pass reads and writes."""

    self_kv: KVCache
    cross_kv: KVCache | None
    first_row: int
    rows: int
    is_whole_batch: bool

    def bind(self, binding: Any) -> None:
        # With input and output on one buffer, attention appends in place.
        self.self_kv.bind(binding.bind_input, "past", self.first_row, self.rows)
        self.self_kv.bind(binding.bind_output, "present", self.first_row, self.rows)
        if self.cross_kv is not None:
            self.cross_kv.bind(binding.bind_input, "cross", self.first_row, self.rows)
            if self.cross_kv.shape.dtype == "int8":  # whose kernel copies it, unless it is in place
                self.cross_kv.bind(binding.bind_output, "cross_present", self.first_row, self.rows)


def step_inputs(feeds: Sequence[Feed], rows: RowRange, width: int, slots: int) -> dict[str, Array]:
    """The graph's inputs, padded to the range's rows, `width` tokens and `slots` slots."""
    padding = [0] * width
    idle = rows.rows - len(feeds)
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
    if rows.cross_kv is not None:
        mask = inputs["source_mask"] = np.zeros((rows.rows, rows.cross_kv.slots), np.int64)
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
    def run(self, feeds: Sequence[Feed], rows: RowRange, is_only_pass: bool) -> list[Scores]:
        """Score each feed's scored tokens. `is_only_pass` says that the step has no other."""

    def rescore(self, feed: Feed, row: RowRange) -> list[Scores]:
        """Run one row's last pass again, with the whole LM head."""

    def unbind(self) -> None:
        """Let go of the caches, which are about to move."""
