"""Forward passes on the CPU, at the exact size of the work."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from runtime.backends.device import Session
from runtime.backends.fast.runner import Feed, RowRange, step_inputs, step_outputs
from runtime.core.arrays import Array
from runtime.core.optimizations import Optimizations
from runtime.core.scores import NO_LOGITS, SHORTLIST, CentredTable, HostTable, Scores, split_scores

_SLOT_ROUNDING = 16  # so that most steps have the shapes of the one before
_COST_OF_A_MISS = 12  # a second pass costs what about this many shortlists of one row save
_ROWS_PER_SAVING = 16  # how many more rows save as much again

Outputs = dict[str, tuple[tuple[int, ...], type]]


class CpuRunner:
    def __init__(self, session: Session, vocab_size: int, optimizations: Optimizations) -> None:
        self._session = session
        self._vocab_size = vocab_size
        optional = [port.name for port in session.get_overridable_initializers()]
        self._has_shortlist = "shortlist" in optional
        self._has_offsets = any(port.name == "logit_offsets" for port in session.get_outputs())
        self._uses_shortlist = optimizations.shortlist and self._has_shortlist
        self._skips_int4_head = "int4_head_rows" in optional and not optimizations.int4_head
        self._debt = 0  # shortlists pause while their misses cost more than they save
        # One for each row that runs alone, and under None the latest for several rows.
        self._bindings: dict[int | None, _Binding] = {}

    def run(self, feeds: Sequence[Feed], rows: RowRange, is_only_pass: bool) -> list[Scores]:
        self._debt = max(0, self._debt - 1 - len(feeds) // _ROWS_PER_SAVING)
        pays = self._uses_shortlist and self._debt <= 2 * _COST_OF_A_MISS
        if pays and all(feed.shortlist for feed in feeds):
            return self._shortlists(feeds, rows, is_only_pass)
        return self._scores(feeds, rows, is_only_pass)

    def rescore(self, feed: Feed, row: RowRange) -> list[Scores]:
        self._debt += _COST_OF_A_MISS
        return self._scores([feed], row, is_only_pass=False)

    def unbind(self) -> None:
        self._bindings = {}

    def _scores(self, feeds: Sequence[Feed], rows: RowRange, is_only_pass: bool) -> list[Scores]:
        ids, values, log_sum_exps, logits, *rest = self._run(feeds, rows, False, is_only_pass)
        table = (
            CentredTable(logits, rest[0], ids, values) if self._has_offsets else HostTable(logits)
        )
        return split_scores(ids, values, log_sum_exps, table)

    def _shortlists(self, feeds: Sequence[Feed], rows: RowRange, is_only: bool) -> list[Scores]:
        """Only the tokens that are proven to be the best. A row that has none runs again."""
        ids, values, ceilings = self._run(feeds, rows, True, is_only)[-3:]
        proven = _count_above(values, ceilings)
        found: list[Scores] = []
        for row, feed in enumerate(feeds):
            places = range(len(found), len(found) + len(feed.nodes))
            if 0 in proven[places.start : places.stop]:
                alone = rows._replace(first_row=rows.first_row + row, rows=1)
                found += self.rescore(feed, alone)
                continue
            for place in places:
                best = values[place, : proven[place]]
                found.append(Scores(ids[place, : len(best)], best, best.item(0), NO_LOGITS, 0))
        return found

    def _run(
        self, feeds: Sequence[Feed], rows: RowRange, shortlist: bool, is_only_pass: bool
    ) -> list[Array]:
        width = max(len(feed.nodes) for feed in feeds)
        slots = -(-max(len(feed.slots) for feed in feeds) // _SLOT_ROUNDING) * _SLOT_ROUNDING
        slots = min(slots, rows.self_kv.slots)
        binding = self._bound_to(rows)
        if not binding.advance(feeds, slots, shortlist):
            inputs = step_inputs(feeds, rows, width, slots)
            if self._has_shortlist:
                inputs["shortlist"] = np.array(shortlist)
            if self._skips_int4_head:
                inputs["int4_head_rows"] = np.array(0)
            binding.feed(inputs, feeds, shortlist)
        scored = len(binding.inputs["scored"])
        counts = (0, scored) if shortlist else (scored, 0)
        # Scores last until the next step, so only a step's only pass may write over the last.
        if not (is_only_pass and binding.reusable == counts):
            binding.allocate(self._outputs(*counts))
        binding.reusable = counts if is_only_pass else None
        self._session.run_with_iobinding(binding.bound)
        outputs = binding.outputs
        if not is_only_pass:  # or each row's binding would hold its logits for good
            binding.outputs = []
        return outputs

    def _outputs(self, scored: int, listed: int) -> Outputs:
        outputs = step_outputs(scored, self._vocab_size)
        if self._has_offsets:
            outputs["logit_offsets"] = ((scored, 1), np.float32)
        if self._has_shortlist:
            outputs["shortlist_ids"] = ((listed, SHORTLIST), np.int64)
            outputs["shortlist_logits"] = ((listed, SHORTLIST), np.float32)
            outputs["shortlist_ceiling"] = ((listed, 1), np.float32)
        return outputs

    def _bound_to(self, rows: RowRange) -> "_Binding":
        place = (rows.first_row, rows.rows)
        key = rows.first_row if rows.rows == 1 else None
        binding = self._bindings.get(key)
        if binding is None or binding.place != place:
            binding = self._bindings[key] = _Binding(self._session.io_binding(), place)
            rows.bind(binding.bound)
        return binding


class _Binding:
    """Writing to an array that is bound already is much quicker than binding another."""

    def __init__(self, bound: Any, place: object) -> None:
        self.bound = bound
        self.place = place
        self.inputs: dict[str, Array] = {}
        self.outputs: list[Array] = []
        self.reusable: tuple[int, int] | None = None
        self._expected: object = None  # the pass that `advance` could set up

    def feed(self, inputs: dict[str, Array], feeds: Sequence[Feed], shortlist: bool) -> None:
        for name, array in inputs.items():
            held = self.inputs.get(name)
            if held is not None and held.shape == array.shape:
                held[...] = array
            else:
                self.inputs[name] = array
                self.bound.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        self._expected = _plain_pass(feeds, inputs["distances"].shape[2], shortlist, ahead=1)

    def advance(self, feeds: Sequence[Feed], slots: int, shortlist: bool) -> bool:
        """Update the inputs in place, if this is the next token of the same lone sequence."""
        if self._expected is None or self._expected != _plain_pass(feeds, slots, shortlist):
            return False
        inputs, (node,) = self.inputs, feeds[0].nodes
        inputs["input_ids"][0, 0] = node.token
        inputs["position_ids"][0, 0] = inputs["past_lengths"][0] = node.position
        inputs["distances"] += 1
        self._expected = _plain_pass(feeds, slots, shortlist, ahead=1)
        return True

    def allocate(self, outputs: Outputs) -> None:
        self.outputs = [np.empty(shape, kind) for shape, kind in outputs.values()]
        for name, array in zip(outputs, self.outputs, strict=True):
            self.bound.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)


def _count_above(values: Array, ceilings: Array) -> list[int]:
    """For each row. A pass pushes NumPy out of the processor's cache, so one row does without."""
    if len(values) > 1:
        return list((values > ceilings).sum(axis=1).tolist())
    ceiling = ceilings.item(0)
    return [len([value for value in values.tolist()[0] if value > ceiling])]


def _plain_pass(feeds: Sequence[Feed], slots: int, shortlist: bool, ahead: int = 0) -> object:
    """What identifies a pass of one token that follows all its row's others; None for any other."""
    feed = feeds[0]
    if len(feeds) > 1 or len(feed.nodes) > 1 or not feed.slots.is_chain():
        return None
    return feed.start + ahead, feed.source_length, slots, shortlist
