"""The shortlist: a cheaper LM head that gives a few precise logits and a ceiling on the rest."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from onnx_ir import Value

from convert.emit.onnx.fused_ops import FusedOps
from convert.emit.onnx.graph import MICROSOFT, Graph
from convert.emit.onnx.lm_head import (
    QuantizedLogits,
    Ranking,
    in_order,
    logits_of_tokens,
    output_ranking,
    quantized_logits,
    rank_head,
    top_candidates,
    top_tokens,
)
from convert.emit.onnx.quantized_matmul import MIDDLE, StoredInt8
from convert.network.architecture import Linear
from convert.quantize.bounded_head import bound_head
from convert.quantize.plan import FLOAT_TYPES, INT4_HEAD
from convert.quantize.rounding import centred
from runtime.core.scores import CANDIDATES, SHORTLIST

_BOUNDED = "shortlist"  # the name of an fp32 LM head's int8 copy
_INT4_HEAD_ROWS = 2  # for more, an int8 matmul is quicker than an int4 one
_DEVIATIONS = 6  # of the int4 LM head's error, by which the best token must lead the unlisted


class Shortlist(NamedTuple):
    logits: Value
    ids: Value
    ceiling: Value


def output_scores_or_shortlist(ops: FusedOps, head: Linear, hidden: Value) -> None:
    """Whichever of the two is not asked for has no rows."""
    graph, vocab_size = ops.graph, head.weight.shape[0]
    wanted = graph.input("shortlist", np.bool_, [], default=False)
    count = min(CANDIDATES, vocab_size)
    has_offsets = ops.plan.of(head.weight) not in FLOAT_TYPES

    def listed(shortlist: Shortlist) -> list[Value]:
        unranked = _empty(graph, np.int64, count), _empty(graph, np.float32, count)
        return [
            *unranked,
            _empty(graph, np.float32),
            _empty(graph, np.float32, vocab_size),
            *[_empty(graph, np.float32, 1)] * has_offsets,
            *shortlist,
        ]

    def by_own_head() -> list[Value]:
        quantized = (_draft_logits if ops.plan.is_draft else quantized_logits)(ops, head, hidden)
        shortlist = partial(_from_quantized, quantized=quantized) if quantized else _from_bounds
        return graph.either(
            wanted,
            lambda: listed(shortlist(ops, head, hidden)),
            lambda: [*filter(None, rank_head(ops, head, hidden, quantized)), *_no_shortlist(graph)],
        )

    if head.name + INT4_HEAD in ops.plan.roundings:
        *by_int4_head, is_settled = graph.either(
            graph.op("And", wanted, _is_few(graph, hidden)),
            lambda: _from_int4_head(ops, head, hidden),
            lambda: [*_no_shortlist(graph), graph.literal([False], np.bool_)],
        )
        ends = graph.either(is_settled, lambda: listed(Shortlist(*by_int4_head)), by_own_head)
    else:
        ends = by_own_head()
    output_ranking(graph, Ranking(*ends[:-3]), count, vocab_size)
    found = Shortlist(*ends[-3:])
    graph.output("shortlist_ids", found.ids, np.int64, ["listed", SHORTLIST])
    graph.output("shortlist_logits", found.logits, np.float32, ["listed", SHORTLIST])
    graph.output("shortlist_ceiling", found.ceiling, np.float32, ["listed", 1])


def _is_few(graph: Graph, hidden: Value) -> Value:
    most = graph.input("int4_head_rows", np.int64, [], default=_INT4_HEAD_ROWS)
    return graph.op("LessOrEqual", graph.op("Shape", hidden, end=1), most)


def _draft_logits(ops: FusedOps, head: Linear, hidden: Value) -> QuantizedLogits | None:
    """By the draft model's int4 LM head for few rows, and by the model's int8 copy for more."""
    if _BOUNDED not in ops.storage.quantized:
        return quantized_logits(ops, head, hidden)
    graph, ((_, rows),) = ops.graph, ops.storage.quantized[_BOUNDED]
    assert isinstance(rows, StoredInt8)

    def by_int4() -> list[Value]:
        quantized = quantized_logits(ops, head, hidden)
        assert quantized is not None
        return [quantized.estimates]

    def by_int8() -> list[Value]:
        x = graph.op("MatMul", hidden, graph.stored(f"{_BOUNDED}.mixing"))
        return [ops.add_bias(rows.dynamic_matmul(graph, x), head)]

    (estimates,) = graph.either(_is_few(graph, hidden), by_int4, by_int8)
    return QuantizedLogits(
        estimates, None, graph.op("MatMul", hidden, graph.stored(f"{_BOUNDED}.centre"))
    )


def _from_quantized(
    ops: FusedOps, head: Linear, hidden: Value, quantized: QuantizedLogits
) -> Shortlist:
    """The best tokens of a quantized bundle's own LM head."""
    found = _shortlist(ops, head, hidden, quantized.estimates)
    return found._replace(ceiling=quantized.logits(ops, found.ceiling))


def _from_int4_head(ops: FusedOps, head: Linear, hidden: Value) -> list[Value]:
    """From the int4 copy of an int8 LM head, and whether its best token leads by the margin."""
    graph, op, int4_head = ops.graph, ops.graph.op, replace(head, name=head.name + INT4_HEAD)
    quantized, rounding = (
        quantized_logits(ops, int4_head, hidden),
        ops.plan.roundings[int4_head.name],
    )
    assert quantized is not None
    found = _shortlist(ops, head, hidden, quantized.estimates, for_few=True)
    key, table = f"{int4_head.name}.errors", head.weight
    errors = graph.weight(key, lambda: _DEVIATIONS * rounding.errors(centred(table.load())))
    margin = op("ReduceL2", op("Mul", hidden, errors), graph.literal([-1]))
    found = found._replace(ceiling=ops.add(quantized.logits(ops, found.ceiling), margin))
    leads = op("Sub", op("Gather", found.logits, graph.literal([0]), axis=1), found.ceiling)
    least = op("ReduceMin", leads, graph.literal([0]), keepdims=0)
    return [*found, op("Greater", least, graph.literal(0, np.float32))]


def _from_bounds(ops: FusedOps, head: Linear, hidden: Value) -> Shortlist:
    """From the int8 copy of an fp32 LM head, whose outputs no true logit can exceed."""
    graph, op, bounded = ops.graph, ops.graph.op, bound_head(head.weight.load())
    last_axis, middle = graph.literal([-1]), graph.literal(MIDDLE, np.uint8)
    one = graph.literal(1, np.float32)

    x = op("MatMul", hidden, graph.weight(f"{_BOUNDED}.mixing", lambda: bounded.mixing))
    step = op(
        "Max",
        ops.multiply(op("ReduceMax", op("Abs", x), last_axis), 1 / 127),
        ops.multiply(op("ReduceL2", x, last_axis), 1 / bounded.input_length),
    )
    x = op("Div", x, step)
    rounded = op("QuantizeLinear", x, one, middle)
    residue = op("ReduceL2", op("Sub", x, op("DequantizeLinear", rounded, one, middle)), last_axis)
    excess = op("Relu", op("Sub", residue, graph.literal(bounded.residue_length, np.float32)))
    # These terms are the same for all of a row's tokens, so only the ceiling gets them.
    shift = ops.add(
        ops.multiply(ops.multiply(excess, bounded.longest_row), step),
        op("MatMul", hidden, graph.weight(f"{_BOUNDED}.centre", lambda: bounded.centre[:, None])),
    )

    rows = StoredInt8.write(graph.weights, _BOUNDED, bounded.rows)
    ops.storage.quantized[_BOUNDED] = [([head], rows)]
    slack = graph.weight(f"{_BOUNDED}.slack", lambda: bounded.slack)
    inputs = rounded, graph.stored(rows.codes), one, rows.stored_scales(graph), middle, None, slack
    ceilings = op("MatMulIntegerToFloat", *inputs, domain=MICROSOFT)
    if head.bias is not None:
        ceilings = ops.add(ceilings, op("Div", ops.constant(head.bias), step))

    found = _shortlist(ops, head, hidden, ceilings)
    return found._replace(ceiling=ops.add(ops.multiply(found.ceiling, step), shift))


def _shortlist(
    ops: FusedOps, head: Linear, hidden: Value, estimates: Value, for_few: bool = False
) -> Shortlist:
    """The tokens that are estimated best, with the best estimate of the rest as the ceiling."""
    graph = ops.graph
    if for_few or ops.plan.is_draft:
        values, ids = top_candidates(graph, estimates, graph.literal([SHORTLIST + 1]))
    else:
        values, ids = top_tokens(ops, estimates, SHORTLIST + 1, head.weight.shape[0])
    ids = graph.op("Gather", ids, graph.literal(range(SHORTLIST)), axis=1)
    ordered = in_order(graph, logits_of_tokens(ops, head, hidden, ids), ids, SHORTLIST)
    return Shortlist(*ordered, graph.op("Gather", values, graph.literal([SHORTLIST]), axis=1))


def _no_shortlist(graph: Graph) -> Shortlist:
    logits, ids = (_empty(graph, kind, SHORTLIST) for kind in (np.float32, np.int64))
    return Shortlist(logits, ids, _empty(graph, np.float32, 1))


def _empty(graph: Graph, dtype: type, *columns: int) -> Value:
    return graph.literal(np.empty((0, *columns)), dtype)
