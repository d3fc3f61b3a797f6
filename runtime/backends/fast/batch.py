"""The step interface over in-place caches. Requests join and leave between any two steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil, isfinite
from typing import TYPE_CHECKING

from runtime.backends import batching
from runtime.backends.fast.kv_cache import KVCache, cache_names, power_of_two
from runtime.backends.fast.lookahead import Follow, Lookahead
from runtime.backends.fast.memory import Move
from runtime.backends.fast.runner import Feed, RowRange, Runner
from runtime.backends.fast.slots import Slots
from runtime.core.arrays import Array
from runtime.core.request import Request
from runtime.core.scores import Scores
from runtime.core.step import Asks
from runtime.core.tree import Node

if TYPE_CHECKING:
    from runtime.backends.fast.backend import FastBackend

_FIRST_SLOTS = 32
_USUAL_SLOTS = 128  # a GPU starts with these
_SOURCE_ROUNDING = 8
_MOST_AHEAD = 16
_PROMPT_CHUNK = batching.TOKENS_PER_RUN  # attention needs memory by this times the length
_KEPT_WHEN_IDLE = 32 << 20  # bytes of cache worth keeping for the next call
_KEPT_ON_A_GPU = 4 << 30  # new caches there mean new captures


@dataclass(eq=False)
class _Row:
    request: Request
    lookahead: Lookahead
    slots: Slots = field(default_factory=Slots)
    exact: int = 0  # how many slots the model itself filled; the rest are a draft's
    released: bool = False


class FastBatch:
    """The running requests fill the first rows of the caches, with no gaps."""

    def __init__(self, backend: FastBackend) -> None:
        self._backend = backend
        self._runner = backend.runner()
        self._drafter = backend.runner("draft") if backend.drafts else self._runner
        self._ran_last = self._runner
        self._spoiled = False
        self._rows: list[_Row] = []
        self._row_of: dict[Request, _Row] = {}
        self._allocate()

    def room(self, waiting: Sequence[Request]) -> int:
        return batching.room(
            list(self._row_of), waiting, self._own.slot_bytes, self._backend.batches
        )

    def admit(self, requests: Sequence[Request]) -> None:
        self._close_gaps()
        first = len(self._rows)
        least = self._own.rows if first or self._runner.keeps_capacity else 1
        rows = max(least, power_of_two(first + len(requests)))
        slots = max(self._own.slots, *map(self._likely_slots, requests))
        self._own.resize(rows, slots, [len(row.slots) for row in self._rows])
        if self._cross is not None:
            self._add_sources(self._cross, [request.source for request in requests])
        for request in requests:
            self._rows.append(self._row_of.setdefault(request, _Row(request, Lookahead(request))))

    def step(self, asks: Asks) -> dict[Request, list[Scores]]:
        for row in self._rows:
            row.slots.truncate(row.exact)
        # Where there are guesses, it is they that say what to compute ahead.
        guessed = self._backend.drafts or self._backend.keeps_apart
        scores = self._step(self._runner, asks, 0 if guessed else _MOST_AHEAD, 0)
        for row in self._rows:
            row.exact = len(row.slots)
        return scores

    def draft(self, asks: Asks, ahead: int, margin: float) -> dict[Request, list[Scores]]:
        return self._step(self._drafter, asks, ahead, margin)

    def release(self, request: Request) -> None:
        self._row_of.pop(request).released = True
        if not self._row_of:
            self._rows = []
            caches = [self._own, self._cross] if self._cross else [self._own]
            held = sum(cache.rows * cache.slots * cache.slot_bytes for cache in caches)
            if held > (_KEPT_ON_A_GPU if self._runner.keeps_capacity else _KEPT_WHEN_IDLE):
                self._runner.forget()
                self._drafter.forget()
                self._allocate()

    def tensors(self, request: Request) -> dict[str, Array]:
        """A request's cached keys and values, each [heads, tokens, head size], for parity."""
        self._close_gaps()
        row = self._row_of[request]
        found: dict[str, Array] = {}
        caches = [
            ("cross", self._cross, len(request.source)),
            ("present", self._own, len(row.slots)),
        ]
        for prefix, cache, length in caches:
            if cache is not None:
                planes = self._backend.memory.read(cache.block)[
                    :, self._rows.index(row), :, :length
                ]
                found |= dict(zip(cache_names(prefix, cache.layers), planes.copy(), strict=True))
        return found

    def _step(
        self, runner: Runner, asks: Asks, ahead: int, margin: float
    ) -> dict[Request, list[Scores]]:
        self._close_gaps()
        row, follow = self._rows[0], None
        nodes = asks.get(row.request, ())
        is_lone = len(self._rows) == len(nodes) == 1 and row.request.argmax_only
        if is_lone and runner is self._ran_last and (known := row.lookahead.take(nodes[0])):
            return {row.request: [known]}
        row.lookahead.forget()
        self._ran_last = runner
        if is_lone and ahead:
            follow = row.lookahead.follow(nodes[0], ahead, margin)
        scores = self._compute(runner, asks, follow)
        answers = {request: [scores[node] for node in nodes] for request, nodes in asks.items()}
        if follow is not None:
            row.lookahead.scores = {node: x for node, x in scores.items() if node is not nodes[0]}
        return answers

    def _compute(self, runner: Runner, asks: Asks, follow: Follow | None) -> dict[Node, Scores]:
        missing = [self._missing(index, asks) for index in range(len(self._rows))]
        scores: dict[Node, Scores] = {}
        # Only a row alone in its run can be longer than a chunk.
        for run in batching.runs([len(nodes) for nodes in missing], self._backend.sharing):
            length = max(len(missing[index]) for index in run)
            size = ceil(length / ceil(length / _PROMPT_CHUNK))
            for start in range(0, length, size):
                chunks = [missing[index][start : start + size] for index in run]
                scores.update(self._run(runner, run, chunks, asks, follow))
        self._spoiled |= not isfinite(sum(found.log_sum_exp for found in scores.values()))
        return scores

    def _allocate(self) -> None:
        memory, cross_shape = self._backend.memory, self._backend.network.cross_cache
        slots = _USUAL_SLOTS if self._runner.keeps_capacity else _FIRST_SLOTS
        self._own = KVCache(memory, self._backend.self_shape, 1, slots)
        self._cross = KVCache(memory, cross_shape, 1, _SOURCE_ROUNDING) if cross_shape else None

    def _likely_slots(self, request: Request) -> int:
        """Growing copies the cache, and an output is seldom twice as long as its input."""
        slots = min(
            len(request.prompt) + min(2 * request.size, _USUAL_SLOTS - 1), request.max_length
        )
        if self._runner.keeps_capacity:
            return power_of_two(slots)
        return -(-slots // _FIRST_SLOTS) * _FIRST_SLOTS

    def _add_sources(self, cross: KVCache, sources: list[list[int]]) -> None:
        if self._own.rows == 1 and not self._runner.keeps_capacity:
            self._cross = self._backend.cross_cache(sources)  # alone, it need not be copied
            return
        held = [len(row.request.source) for row in self._rows]
        lengths = [len(source) for source in sources]
        needed = -(-max(held + lengths) // _SOURCE_ROUNDING) * _SOURCE_ROUNDING
        # Cross-attention costs by the capacity, so that follows the longest source down too.
        slots = cross.slots if needed <= cross.slots <= 1.25 * needed else needed
        if self._runner.keeps_capacity:
            slots = max(cross.slots, _USUAL_SLOTS, power_of_two(needed))
        cross.resize(self._own.rows, slots, held)
        for run in batching.runs(lengths, self._backend.sharing):
            moves = [Move(at, range(lengths[i]), len(held) + i) for at, i in enumerate(run)]
            cross.copy(moves, self._backend.cross_cache(sources[run.start : run.stop]))

    def _close_gaps(self) -> None:
        """Move the last rows into the places of those released."""
        rows, own, cross = self._rows, [], []
        while len(rows) > len(self._row_of):
            last = rows.pop()
            if not last.released:
                gap = next(index for index, row in enumerate(rows) if row.released)
                rows[gap] = last
                own.append(Move(len(rows), range(len(last.slots)), gap))
                cross.append(Move(len(rows), range(len(last.request.source)), gap))
        if own:
            self._own.copy(own)
            if self._cross is not None:
                self._cross.copy(cross)
        if self._spoiled:  # a mask does not hide NaN, so a failed request must leave none behind
            self._own.renew([len(row.slots) for row in rows])
            if self._cross is not None:
                self._cross.renew([len(row.request.source) for row in rows])
            self._spoiled = False

    def _missing(self, index: int, asks: Asks) -> list[Node]:
        """The nodes that a row must compute, once it has dropped those that it no longer needs."""
        row = self._rows[index]
        if row.request not in asks:
            return []
        nodes, needed = row.slots.missing(asks[row.request])
        if len(row.slots) == row.exact:  # in the middle of a draft, every slot must stay put
            if moved := row.slots.retain(needed):
                self._own.copy([Move(index, moved[1], index, moved[0])])
            row.exact = len(row.slots)
        return nodes

    def _run(
        self,
        runner: Runner,
        run: range,
        chunks: list[list[Node]],
        asks: Asks,
        follow: Follow | None,
    ) -> dict[Node, Scores]:
        rows = self._rows[run.start : run.stop]
        needed = max(len(row.slots) for row in rows) + runner.padded(max(map(len, chunks)))
        if needed > self._own.slots:
            lengths = [len(row.slots) for row in self._rows]
            self._own.resize(self._own.rows, power_of_two(needed), lengths)
        feeds, scored = [], []
        for row, nodes in zip(rows, chunks, strict=True):
            asked = set(asks[row.request])
            places = [place for place, node in enumerate(nodes) if node in asked]
            scored += [nodes[place] for place in places]
            start, request = len(row.slots), row.request
            row.slots.append(nodes)
            feeds.append(
                Feed(row.slots, start, nodes, places, len(request.source), request.argmax_only)
            )
        first, end = rows[0].slots, len(rows[0].slots)
        if follow is not None and len(chunks[0]) == 1 and first.is_chain():
            feeds = [feeds[0]._replace(follow=follow)]
        window = RowRange(self._own, self._cross, run.start, len(run), len(run) == len(self._rows))
        found = runner.run(feeds, window)  # it scores one token even if none is asked
        return dict(zip(scored + first.nodes[end:], found, strict=False))
