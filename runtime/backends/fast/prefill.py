"""Prefill: encoding sources and computing prompts, a bounded amount at a time."""

from collections.abc import Sequence
from typing import NamedTuple

from runtime.backends.batching import group_rows
from runtime.backends.fast.encoder import Encoder
from runtime.backends.fast.memory import Move
from runtime.backends.fast.prefix_cache import PrefixCache
from runtime.backends.fast.prefix_reuse import PrefixReuse
from runtime.backends.fast.rows import Row, Rows
from runtime.backends.footprint import CacheSize
from runtime.core.request import Request
from runtime.core.step import Asks, BatchInvariance
from runtime.core.tree import Node, path_to

_ENCODER_CHUNK = 256  # tokens, whose attention scores then stay in the processor's cache


class Turn(NamedTuple):
    ready: list[Request]
    chunk: Asks  # the last node of the next chunk of a long prompt, for the decoder to compute


class Prefill:
    def __init__(
        self,
        rows: Rows,
        encoder: Encoder | None,
        prefix_cache: PrefixCache | None,
        invariance: BatchInvariance,
        free_padding: float,
        is_replica: bool,
    ) -> None:
        self.reuse = prefix_cache and PrefixReuse(rows, prefix_cache, invariance)
        self._rows = rows
        self._encoder = encoder
        self._invariance = invariance
        self._free_padding = free_padding
        self._is_replica = is_replica

    def take_turn(self, asks: Asks, tokens: int) -> Turn:
        """Finish the short inputs that fit in `tokens`, and take the first long one a chunk on."""
        short: list[Row] = []
        long: Row | None = None
        spent = 0
        for request, asked in asks.items():
            row = self._rows.by_request[request]
            if self.reuse and not self.reuse.restore(row, asked[0]):
                continue
            work = _unasked(row, asked[0]) + request.source_length - row.encoded
            if work > tokens or self._needs_chunks(row):
                long = long or row
            elif spent + work <= tokens:
                short.append(row)
                spent += work
            else:
                spent = tokens  # a later input must not overtake this one
        self._encode_whole([row for row in short if not row.is_encoded])
        chunk = self._next_chunk(long, asks[long.request][0], tokens) if long else {}
        return Turn([row.request for row in short], chunk)

    def encode(self, rows: Sequence[Row]) -> None:
        """All that is left of some sources."""
        self._encode_whole([row for row in rows if not self._needs_chunks(row)])
        for row in rows:
            while not row.is_encoded:
                self._encode_chunk(row)

    def _next_chunk(self, row: Row, first_asked: Node, tokens: int) -> Asks:
        if row.is_encoded:
            left = self._invariance.least_wide - 1  # for the pass of the first asked node
            end = len(row.slots) + min(tokens, _unasked(row, first_asked) - left)
            return {row.request: path_to(first_asked, end - 1)[:1]}
        assert self._encoder is not None
        if self._encoder.stages and (row.request.source_length > tokens or self._needs_chunks(row)):
            self._encode_chunk(row)
        else:
            self._encode_whole([row])
        return {}

    def _needs_chunks(self, row: Row) -> bool:
        """Whether the attention of its whole source would not fit in one pass."""
        is_large = row.request.source_length**2 > self._rows.capacity.workspace.pairs
        return not row.is_encoded and (is_large or row.encoding is not None)

    def _encode_whole(self, rows: Sequence[Row]) -> None:
        encoder, cache = self._encoder, self._rows.cross_kv
        if not rows or encoder is None or cache is None:
            return
        rows = sorted(rows, key=lambda row: -row.request.source_length)
        lengths = [row.request.source_length for row in rows]
        most = self._rows.capacity.workspace.tokens_per_pass(max(lengths))
        if self._is_replica:  # one core gains nothing from a larger pass, which takes more memory
            most = min(most, _ENCODER_CHUNK)
        for group in group_rows(lengths, most, self._invariance, self._free_padding):
            part, longest = rows[group.start : group.stop], max(lengths[group.start : group.stop])
            requests = [row.request for row in part]
            if not requests[0].features:  # whose flash attention keeps no scores
                self._rows.note_pass(0, len(part) * longest**2)
            if len(part) == 1 and longest == cache.slots:
                encoder.encode_into(requests, cache, part[0].index)
            else:
                new = encoder.new_cache(len(part), longest)
                encoder.encode_into(requests, new, 0)
                moves = [
                    Move(at, range(row.request.source_length), row.index)
                    for at, row in enumerate(part)
                ]
                cache.copy(moves, new)
            for row in part:
                self._add_encoded(row, row.request.source_length)

    def _encode_chunk(self, row: Row) -> None:
        encoder, cache, length = self._encoder, self._rows.cross_kv, row.request.source_length
        assert encoder is not None
        assert cache is not None
        if row.encoding is None:
            workspace = self._rows.capacity.footprint.workspace(CacheSize(1, 0, length), 0)
            size = min(workspace.tokens_per_pass(length), _ENCODER_CHUNK)
            self._rows.note_pass(0, size * length)
            row.encoding = encoder.encode_in_chunks(row.request, size)
        if part := next(row.encoding):
            cache.copy([Move(0, range(part.slots), row.index, row.encoded)], part)
            self._add_encoded(row, part.slots)

    def _add_encoded(self, row: Row, count: int) -> None:
        row.encoded += count
        if row.is_encoded:
            row.encoding = None
            if self.reuse:
                self.reuse.store_source(row)


def _unasked(row: Row, first_asked: Node) -> int:
    """How many tokens before the first asked node are still to be computed."""
    return max(0, first_asked.position - len(row.slots))
