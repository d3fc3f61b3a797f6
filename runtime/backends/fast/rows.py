"""A batch's KV caches, and which request has which row of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce

from runtime.backends.fast.capacity import Capacity, Need
from runtime.backends.fast.kv_cache import KVCache
from runtime.backends.fast.memory import Memory, Move
from runtime.backends.fast.runner import Feed, RowRange, Runner
from runtime.backends.fast.slots import Slots
from runtime.bundle.manifest import Network
from runtime.core.request import Request


@dataclass(eq=False)
class Row:
    request: Request
    index: int
    need: Need
    slots: Slots = field(default_factory=Slots)
    exact: int = 0  # how many slots the model itself filled; the rest are the draft model's
    encoded: int = 0  # how many slots of the cross-attention KV cache are filled
    encoding: Iterator[KVCache | None] | None = None  # a long source's remaining passes
    holds_nan: bool = False
    last_pass: tuple[Runner, Feed] | None = None

    @property
    def is_encoded(self) -> bool:
        return self.encoded == self.request.source_length


class Rows:
    """The running requests fill the first rows of the caches. `close_gaps` keeps that so."""

    def __init__(
        self,
        network: Network,
        memory: Memory,
        capacity: Capacity,
        runner: Runner,
        draft_runner: Runner | None,
    ) -> None:
        assert network.self_cache is not None
        self.capacity = capacity
        self.runner = runner
        self.draft_runner = draft_runner
        self.self_kv = KVCache(memory, network.self_cache)
        self.cross_kv = KVCache(memory, network.cross_cache) if network.cross_cache else None
        self.by_request: dict[Request, Row] = {}
        self.in_order: list[Row] = []  # with released ones, until the gaps are closed
        self.may_hold_nan = False
        self.ran_large_pass = False

    def admit(self, waiting: Sequence[Request]) -> int:
        self.close_gaps()
        needs = [self.capacity.need_of(request) for request in waiting]
        count = self.capacity.account.admit(
            waiting, lambda: self.capacity.admit(self._need(), needs)
        )
        for request, need in zip(waiting[:count], needs, strict=False):
            self.in_order.append(Row(request, len(self.in_order), need))
            self.by_request[request] = self.in_order[-1]
        if count:
            self._resize()
        return count

    def grow(self, slots: int) -> None:
        self.capacity.grow(self._need()._replace(slots=slots))
        self._resize()

    def release(self, request: Request) -> None:
        row = self.by_request.pop(request)
        # Only a step's scores show whether the encoder's output was finite.
        self.may_hold_nan |= row.holds_nan or bool(row.encoded and not row.exact)
        if not self.by_request:
            self.in_order = []
            if not self.capacity.release():
                self.free()

    def free(self) -> None:
        self.unbind()
        for cache in filter(None, (self.self_kv, self.cross_kv)):
            cache.resize(0, 0, [])
        self.may_hold_nan = False

    def close_gaps(self) -> None:
        """Move the last rows into the places of those that were released."""
        if len(self.in_order) > len(self.by_request):
            self._move_last_rows()
        if self.may_hold_nan:  # a mask does not hide NaN, so a failed request must leave none
            self.unbind()
            for cache, lengths in self._caches():
                cache.renew(lengths)
            self.may_hold_nan = False

    def range_of(self, rows: range) -> RowRange:
        is_whole = len(rows) == len(self.in_order)
        return RowRange(self.self_kv, self.cross_kv, rows.start, len(rows), is_whole)

    def note_pass(self, scored: int, pairs: int) -> None:
        self.ran_large_pass |= self.capacity.footprint.is_large(scored, pairs)

    def _move_last_rows(self) -> None:
        rows, live = self.in_order, len(self.by_request)
        gaps = [row.index for row in rows[:live] if self.by_request.get(row.request) is not row]
        moving = [row for row in rows[live:] if self.by_request.get(row.request) is row]
        pairs = list(zip(moving, gaps, strict=True))
        for cache, lengths in self._caches():
            cache.copy([Move(row.index, range(lengths[row.index]), gap) for row, gap in pairs])
        for row, gap in pairs:
            rows[gap], row.index = row, gap
            self.may_hold_nan |= row.holds_nan
        del rows[live:]

    def _need(self) -> Need:
        need = reduce(Need.joined, (row.need for row in self.in_order), Need())
        return need._replace(slots=max([need.slots, *(len(row.slots) for row in self.in_order)]))

    def _resize(self) -> None:
        rows, *slots = self.capacity.size
        for (cache, lengths), count in zip(self._caches(), slots, strict=False):
            if (rows, count) != (cache.rows, cache.slots):
                self.unbind()
                cache.resize(rows, count, lengths)
        self.capacity.settle(self._need())

    def _caches(self) -> Iterator[tuple[KVCache, list[int]]]:
        """Each cache, with the slots that each of its rows has filled."""
        yield self.self_kv, [len(row.slots) for row in self.in_order]
        if self.cross_kv is not None:
            yield self.cross_kv, [row.encoded for row in self.in_order]

    def unbind(self) -> None:
        for runner in filter(None, (self.runner, self.draft_runner)):
            runner.unbind()
