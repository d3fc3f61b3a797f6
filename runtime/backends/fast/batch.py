"""The step interface over in-place KV caches. Requests join and leave between any two steps."""

from collections.abc import Callable, Iterable, Sequence
from math import isfinite

from runtime.backends.batching import chunks, group_rows
from runtime.backends.fast.memory import Move
from runtime.backends.fast.prefill import Prefill
from runtime.backends.fast.rows import Row, Rows
from runtime.backends.fast.runner import Feed, RowRange, Runner
from runtime.core.arrays import Array
from runtime.core.request import Request
from runtime.core.scores import Scores
from runtime.core.step import Asks, BatchInvariance
from runtime.core.tree import Node

# Some neighbouring rows, and the nodes that each of them computes.
Group = tuple[range, list[list[Node]]]


class FastBatch:
    def __init__(
        self,
        rows: Rows,
        prefill: Prefill,
        invariance: BatchInvariance,
        free_padding: float,
        shrink_arenas: Callable[[], None],
        alignment_pass: Callable[[Feed, RowRange], Array],
    ) -> None:
        self._rows = rows
        self._prefill = prefill
        self._invariance = invariance
        self._free_padding = free_padding
        self._shrink_arenas = shrink_arenas
        self._alignment_pass = alignment_pass
        self._drafted: set[Row] = set()

    @property
    def max_scored(self) -> int:
        return self._rows.capacity.workspace.scored

    def admit(self, waiting: Sequence[Request]) -> int:
        return self._rows.admit(waiting)

    def prefill(self, asks: Asks, tokens: int) -> list[Request]:
        self._forget_drafts()
        self._rows.close_gaps()
        ready, chunk = self._prefill.take_turn(asks, tokens)
        if chunk:
            self.step(chunk)
        return ready

    def reserve(self, asks: Asks) -> None:
        self._forget_drafts()
        self._plan(asks)

    def step(self, asks: Asks) -> dict[Request, list[Scores]]:
        self._forget_drafts()
        scores = self._compute(self._rows.runner, asks)
        for request in asks:
            row = self._rows.by_request[request]
            row.exact = len(row.slots)
            if self._prefill.reuse:
                self._prefill.reuse.store_prompt(row)
        return scores

    def draft(self, asks: Asks) -> dict[Request, list[Scores]]:
        assert self._rows.draft_runner is not None
        self._drafted.update(self._rows.by_request[request] for request in asks)
        return self._compute(self._rows.draft_runner, asks)

    def rescore(self, request: Request) -> dict[Node, Scores]:
        row = self._rows.by_request[request]
        assert row.last_pass is not None
        runner, feed = row.last_pass
        alone = self._rows.range_of(range(row.index, row.index + 1))
        return dict(zip(feed.nodes, runner.rescore(feed, alone), strict=True))

    def align(self, request: Request, tokens: Sequence[int]) -> Array:
        row, nodes = self._rows.by_request[request], request.tree.chain(tokens)
        if len(nodes) > self._rows.self_kv.slots:
            self._rows.grow(len(nodes))
        row.slots.truncate(0)
        row.slots.append(nodes)
        row.exact = len(nodes)
        feed = Feed(row.slots, 0, nodes, [], row.encoded, shortlist=False)
        return self._alignment_pass(feed, self._rows.range_of(range(row.index, row.index + 1)))

    def release(self, request: Request) -> None:
        if self._prefill.reuse:
            self._prefill.reuse.store_output(self._rows.by_request[request])
        self._rows.release(request)

    def trim(self) -> None:
        self._rows.capacity.account.release()
        if self._rows.ran_large_pass:
            self._rows.ran_large_pass = False
            self._rows.unbind()
            self._shrink_arenas()

    def close(self) -> None:
        self._rows.free()
        self._rows.capacity.account.release()
        # An error's traceback may keep this batch alive, and must not keep the weights.
        del self._rows, self._prefill, self._shrink_arenas, self._alignment_pass, self._drafted

    def tensors(self, request: Request) -> dict[str, Array]:
        """A request's cached keys and values, each [heads, tokens, head size], for parity."""
        row, cross = self._rows.by_request[request], self._rows.cross_kv
        found = cross.read("cross", row.index, row.encoded) if cross else {}
        return found | self._rows.self_kv.read("present", row.index, len(row.slots))

    def _forget_drafts(self) -> None:
        while self._drafted:
            row = self._drafted.pop()
            row.slots.truncate(row.exact)

    def _plan(self, asks: Asks) -> list[Group]:
        """Share the missing nodes out among forward passes, and grow the caches to hold them."""
        rows = self._rows
        rows.close_gaps()
        missing = [self._missing(row, asks.get(row.request)) for row in rows.in_order]
        if len(missing) == 1 and 0 < len(missing[0]) <= rows.self_kv.slots - len(
            rows.in_order[0].slots
        ):
            return [(range(1), missing)]  # a lone request's usual step
        lengths = [len(nodes) for nodes in missing]
        while True:
            groups = list(
                group_rows(lengths, self._tokens_per_pass(), self._invariance, self._free_padding)
            )
            # A pass pads each of its rows to the widest.
            ends = (
                max(len(rows.in_order[index].slots) for index in group)
                + max(lengths[group.start : group.stop])
                for group in groups
            )
            needed = max(ends, default=0)
            if needed <= rows.self_kv.slots:
                return [(group, missing[group.start : group.stop]) for group in groups]
            rows.grow(needed)

    def _missing(self, row: Row, asked: Sequence[Node] | None) -> list[Node]:
        """The nodes that a row must compute, once it has dropped those that it no longer needs."""
        if not asked:
            return []
        nodes, needed = row.slots.missing(asked)
        if len(row.slots) == row.exact:  # while the draft model runs, every slot must stay put
            if moved := row.slots.retain(needed):
                self._rows.self_kv.copy([Move(row.index, moved[1], row.index, moved[0])])
            row.exact = len(row.slots)
        return nodes

    def _tokens_per_pass(self) -> int:
        capacity = self._rows.capacity
        return capacity.workspace.tokens_per_pass(max(capacity.size[1:]))

    def _compute(self, runner: Runner, asks: Asks) -> dict[Request, list[Scores]]:
        groups, most = self._plan(asks), self._tokens_per_pass()
        by_request = self._rows.by_request
        if unencoded := [by_request[x] for x in asks if not by_request[x].is_encoded]:
            self._prefill.encode(unencoded)
        scores: dict[Node, Scores] = {}
        for group, missing in groups:
            if len(missing[0]) <= most:
                scores.update(self._forward(runner, group, missing, asks, is_chunk=False))
                continue
            for chunk in chunks(len(missing[0]), most):  # such a row is alone in its group
                nodes = [missing[0][chunk]]
                scores.update(self._forward(runner, group, nodes, asks, is_chunk=True))
        answers = {request: [scores[node] for node in nodes] for request, nodes in asks.items()}
        if not isfinite(sum(found.log_sum_exp for found in scores.values())):
            self._rows.may_hold_nan = True
            for request, own in answers.items():
                by_request[request].holds_nan |= not all(isfinite(x.log_sum_exp) for x in own)
        return answers

    def _forward(
        self, runner: Runner, group: range, missing: list[list[Node]], asks: Asks, is_chunk: bool
    ) -> Iterable[tuple[Node, Scores]]:
        feeds, scored = [], []
        for row, nodes in zip(self._rows.in_order[group.start : group.stop], missing, strict=True):
            request, start = row.request, len(row.slots)
            asked = set(asks[request])
            places = [place for place, node in enumerate(nodes) if node in asked]
            scored += [nodes[place] for place in places]
            row.slots.append(nodes)
            # After a miss the row runs again, so a pass that includes a prompt is not worth it.
            shortlist = request.argmax_only and len(places) == len(nodes) and not is_chunk
            feeds.append(Feed(row.slots, start, nodes, places, row.encoded, shortlist))
            row.last_pass = runner, feeds[-1]
        rows = self._rows.range_of(group)
        if (tokens := sum(map(len, missing))) > 1:
            self._rows.note_pass(len(scored), tokens * rows.self_kv.slots)
        found = runner.run(feeds, rows, is_only_pass=rows.is_whole_batch and not is_chunk)
        return zip(scored, found, strict=False)  # it scores one token even if none is asked
