"""A cheaper end for a step graph: a few exact logits, and a ceiling on all the others."""

import numpy as np

from convert.emit.fused_ops import FusedOps
from convert.emit.graph import MICROSOFT
from convert.emit.integer_products import MIDDLE, StoredChannels
from convert.emit.scores import logits_of_tokens, top_candidates
from convert.network.architecture import Linear
from convert.precision.bounded_head import bound_head
from runtime.backends.step import SHORTLIST


def output_shortlist(ops: FusedOps, head: Linear, hidden: str) -> str:
    """Take the first `shortlisted` rows of `hidden`, and give back the others."""
    graph, op = ops.graph, ops.graph.op
    count = graph.input("shortlisted", np.int64, [1], default=[0])
    others = op("Slice", hidden, count, graph.literal([np.iinfo(np.int64).max]))
    hidden = op("Slice", hidden, graph.literal([0]), count)
    ids, ceiling = _likeliest(ops, head, hidden)
    logits = logits_of_tokens(ops, head, hidden, ids)
    logits, order = top_candidates(graph, logits, graph.literal([SHORTLIST]))
    axes: list[int | str] = ["shortlisted", SHORTLIST]
    graph.output("shortlist_ids", op("GatherElements", ids, order, axis=1), np.int64, axes)
    graph.output("shortlist_logits", logits, np.float32, axes)
    graph.output("shortlist_ceiling", ceiling, np.float32, ["shortlisted", 1])
    return others


def _likeliest(ops: FusedOps, head: Linear, hidden: str) -> tuple[str, str]:
    """The tokens with the highest ceilings, and the highest ceiling of the rest."""
    graph, op, bounded = ops.graph, ops.graph.op, bound_head(head.weight.load())
    last_axis, middle = graph.literal([-1]), graph.literal(MIDDLE, np.uint8)
    one = graph.literal(1, np.float32)

    x = op("MatMul", hidden, graph.weight("shortlist.mixing", lambda: bounded.mixing))
    step = op(
        "Max",
        ops.multiply(op("ReduceMax", op("Abs", x), last_axis), 1 / 127),
        ops.multiply(op("ReduceL2", x, last_axis), 1 / bounded.input_length),
    )
    x = op("Div", x, step)
    rounded = op("QuantizeLinear", x, one, middle)
    residue = op("ReduceL2", op("Sub", x, op("DequantizeLinear", rounded, one, middle)), last_axis)
    excess = op("Relu", op("Sub", residue, graph.literal(bounded.residue_length, np.float32)))
    # What is the same for all of a row's tokens waits until only one is left.
    shift = ops.add(
        ops.multiply(ops.multiply(excess, bounded.longest_row), step),
        op("MatMul", hidden, graph.weight("shortlist.centre", lambda: bounded.centre[:, None])),
    )

    rows = StoredChannels.write(graph.weights, "shortlist", bounded.rows)
    slack = graph.weight("shortlist.slack", lambda: bounded.slack)
    inputs = rounded, graph.stored(rows.codes), one, rows.stored_scales(graph), middle, "", slack
    ceilings = op("MatMulIntegerToFloat", *inputs, domain=MICROSOFT)
    if head.bias is not None:
        ceilings = ops.add(ceilings, op("Div", ops.constant(head.bias), step))

    values, ids = top_candidates(graph, ceilings, graph.literal([SHORTLIST + 1]))
    listed = graph.ops("Split", [ids, graph.literal([SHORTLIST, 1])], 2, axis=1)[0]
    first_unlisted = op("Gather", values, graph.literal([SHORTLIST]), axis=1)
    return listed, ops.add(ops.multiply(first_unlisted, step), shift)
