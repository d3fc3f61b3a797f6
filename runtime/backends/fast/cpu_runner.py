"""Steps on the CPU, at the exact size of the work."""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from runtime.backends.fast.runner import Feed, RowRange, step_inputs, step_outputs
from runtime.backends.sessions import Session
from runtime.core.arrays import Array
from runtime.core.scores import SHORTLIST, HostTable, Scores, split_scores
from runtime.core.tree import Node

_SLOT_ROUNDING = 16  # so that most steps have the shapes of the one before
_SHORT_RUN = 64  # tokens in a row; only a longer run can be followed by another in the same step
_COST_OF_A_MISS = 12  # a second run costs what about this many shortlists of one row save
_ROWS_PER_SAVING = 16  # how many more rows save as much again
_SECONDS_AHEAD = 0.02  # for which a stream, or a new call, may be kept waiting

Outputs = dict[str, tuple[tuple[int, ...], type]]


class CpuRunner:
    keeps_capacity = False

    def __init__(self, session: Session, vocab_size: int) -> None:
        self._session = session
        self._vocab_size = vocab_size
        self._can_shortlist = "shortlist" in [
            x.name for x in session.get_overridable_initializers()
        ]
        self._debt = 0  # shortlists pause while they cost more than they save
        self._blocks: object = None
        self._bindings: dict[int | None, _Binding] = {}  # by a row alone, or the latest for several

    def padded(self, width: int) -> int:
        return width

    def run(self, feeds: Sequence[Feed], window: RowRange) -> list[Scores]:
        self._debt = max(0, self._debt - 1 - len(feeds) // _ROWS_PER_SAVING)
        # A miss runs a row's tokens again, so a prompt is not worth the risk.
        suits = all(feed.argmax_only and len(feed.scored) == len(feed.nodes) for feed in feeds)
        if suits and self._can_shortlist and self._debt <= 2 * _COST_OF_A_MISS:
            return self._shortlists(feeds, window)
        return self._scores(feeds, window)

    def forget(self) -> None:
        self._blocks, self._bindings = None, {}

    def _scores(self, feeds: Sequence[Feed], window: RowRange) -> list[Scores]:
        ids, values, log_sum_exps, logits = self._run(feeds, window, shortlist=False)[:4]
        return split_scores(ids, values, log_sum_exps, HostTable(logits))

    def _shortlists(self, feeds: Sequence[Feed], window: RowRange) -> list[Scores]:
        """Only the tokens that are proven to be the best. A row that needs more runs again."""
        ids, values, ceilings = outputs = self._run(feeds, window, shortlist=True)[4:]
        rows = list(enumerate(feeds))
        if feeds[0].follow is not None:
            fed, (ids, values, ceilings) = self._run_ahead(feeds[0], window, outputs)
            rows = [(0, feed) for feed in fed]
        proven = (values > ceilings).sum(axis=1).tolist()
        found: list[Scores] = []
        for row, feed in rows:
            table = _Rerun(partial(self._after_a_miss, feed, window, row))
            for place in range(len(feed.nodes)):
                if count := proven[len(found)]:
                    best = values[len(found), :count]
                    found.append(Scores(ids[len(found), :count], best, best.item(0), table, place))
                else:
                    found.append(table.scores()[place])
        return found

    def _run_ahead(
        self, feed: Feed, window: RowRange, outputs: list[Array]
    ) -> tuple[list[Feed], list[Array]]:
        """Go on from a run of one token, with as little as can be done between runs."""
        binding, (ids, values, ceiling), follow = self._bound_to(window), outputs, feed.follow
        assert follow is not None
        room = min(binding.inputs["distances"].shape[2], window.own.slots)
        node, nodes, kept = feed.nodes[0], [], [[output.copy()] for output in outputs]
        deadline = binding.began + _SECONDS_AHEAD
        while node.position + 1 < room and 2 * perf_counter() - binding.began < deadline:
            best = values.item(0)
            following = follow(node, ids.item(0), best - values.item(1))
            if following is None or not best > ceiling.item(0):
                break
            nodes.append(node := following)
            binding.advance(node)
            binding.run(self._session)
            for copies, output in zip(kept, outputs, strict=True):
                copies.append(output.copy())
        feed.slots.append(nodes)
        fed = [feed._replace(start=node.position, nodes=[node]) for node in nodes]
        return [feed, *fed], [np.concatenate(copies) for copies in kept]

    def _after_a_miss(self, feed: Feed, window: RowRange, row: int) -> list[Scores]:
        self._debt += _COST_OF_A_MISS
        alone = window._replace(first_row=window.first_row + row, rows=1, is_whole_batch=False)
        return self._scores([feed], alone)

    def _run(self, feeds: Sequence[Feed], window: RowRange, shortlist: bool) -> list[Array]:
        width = max(len(feed.nodes) for feed in feeds)
        slots = -(-max(len(feed.slots) for feed in feeds) // _SLOT_ROUNDING) * _SLOT_ROUNDING
        inputs = step_inputs(feeds, window, width, slots)
        listed = len(inputs["scored"]) * shortlist
        if self._can_shortlist:
            inputs["shortlist"] = np.array(shortlist)
        binding = self._bound_to(window)
        binding.feed(inputs)
        counts = (len(inputs["scored"]) - listed, listed)
        # Scores last until the next step, so only a step's sole run may write over the last.
        is_sole_run = window.is_whole_batch and width <= _SHORT_RUN
        if not (is_sole_run and binding.reusable == counts):
            binding.allocate(self._outputs(*counts))
        binding.reusable = counts if is_sole_run else None
        binding.run(self._session)
        return binding.outputs

    def _outputs(self, scored: int, listed: int) -> Outputs:
        outputs = step_outputs(scored, self._vocab_size)
        if self._can_shortlist:
            outputs["shortlist_ids"] = ((listed, SHORTLIST), np.int64)
            outputs["shortlist_logits"] = ((listed, SHORTLIST), np.float32)
            outputs["shortlist_ceiling"] = ((listed, 1), np.float32)
        return outputs

    def _bound_to(self, window: RowRange) -> "_Binding":
        if self._blocks != window.blocks:
            self._blocks, self._bindings = window.blocks, {}
        place = (window.first_row, window.rows)
        key = window.first_row if window.rows == 1 else None
        binding = self._bindings.get(key)
        if binding is None or binding.place != place:
            binding = self._bindings[key] = _Binding(self._session.io_binding(), place)
            window.bind(binding.bound)
        return binding


class _Binding:
    """Writing to an array that is bound already is much quicker than binding another."""

    def __init__(self, bound: Any, place: object) -> None:
        self.bound = bound
        self.place = place
        self.began = 0.0  # its latest run
        self.outputs: list[Array] = []
        self.reusable: tuple[int, int] | None = None
        self.inputs: dict[str, Array] = {}

    def feed(self, inputs: dict[str, Array]) -> None:
        for name, array in inputs.items():
            held = self.inputs.get(name)
            if held is not None and held.shape == array.shape:
                held[...] = array
            else:
                self.inputs[name] = array
                self.bound.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def advance(self, node: Node) -> None:
        """Feed the next token of a plain sequence, where a slot's index is its position."""
        inputs = self.inputs
        inputs["input_ids"][0, 0] = node.token
        inputs["position_ids"][0, 0] = inputs["past_lengths"][0] = node.position
        inputs["distances"] += 1

    def run(self, session: Session) -> None:
        self.began = perf_counter()
        session.run_with_iobinding(self.bound)

    def allocate(self, outputs: Outputs) -> None:
        self.outputs = [np.empty(shape, kind) for shape, kind in outputs.values()]
        for name, array in zip(outputs, self.outputs, strict=True):
            self.bound.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)


class _Rerun:
    """The full scores of a row that was shortlisted, computed if they are wanted after all."""

    mixer = None

    def __init__(self, compute: Callable[[], list[Scores]]) -> None:
        self._compute = compute
        self._scores: list[Scores] = []

    def scores(self) -> list[Scores]:
        self._scores = self._scores or self._compute()
        return self._scores

    def row(self, index: int) -> Array:
        return self.scores()[index].logits()
