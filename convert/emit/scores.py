"""The end of a step graph: the logits, their best candidates, and their log-sum-exp."""

from dataclasses import replace

import numpy as np

from convert.emit.fused_ops import FusedOps
from convert.emit.graph import Graph
from convert.emit.products import look_up
from convert.network.architecture import Linear
from convert.precision.plan import FLOAT_TYPES
from convert.precision.rounding import centred
from runtime.backends.step import CANDIDATES
from runtime.bundle import Precision

_RESCORED: dict[Precision, int] = {"int8": 16, "int4": CANDIDATES}


def output_scores(ops: FusedOps, head: Linear, hidden: str) -> None:
    """`hidden` is [scored, width]."""
    graph, vocab_size = ops.graph, head.weight.shape[0]
    count = min(CANDIDATES, vocab_size)
    logits = _logits(ops, head, hidden)
    values, ids = top_candidates(graph, logits, graph.literal([count]))
    if ops.plan.of(head.weight) not in FLOAT_TYPES:
        # A quantized head causes most changed tokens, so its best few are computed again.
        again = min(count, _RESCORED[ops.plan.precision])
        best = graph.op("Gather", ids, graph.literal(range(again)), axis=1)
        precise = logits_of_tokens(ops, head, hidden, best)
        logits = graph.op("ScatterElements", logits, best, precise, axis=1)
        values = graph.op("GatherElements", logits, ids, axis=1)
        values, order = top_candidates(graph, values, graph.literal([count]))
        ids = graph.op("GatherElements", ids, order, axis=1)
    output_ranking(graph, logits, values, ids, count, vocab_size)


def top_candidates(graph: Graph, logits: str, count: str) -> list[str]:
    """Their values and their indices, best first."""
    return graph.ops("TopK", [logits, count], 2)


def output_ranking(
    graph: Graph, logits: str, values: str, ids: str, count: int | str, vocab_size: int | str
) -> None:
    # The best logit minus its log-probability. ReduceLogSumExp is several times slower on the CPU,
    # and reductions need cuDNN on CUDA.
    op, first = graph.op, graph.literal(0)
    shares = op("GatherElements", op("Softmax", logits), ids, axis=1)
    best, share = (op("Gather", row, first, axis=1) for row in (values, shares))
    graph.output("top_ids", ids, np.int64, ["scored", count])
    graph.output("top_logits", values, np.float32, ["scored", count])
    graph.output("log_sum_exp", op("Sub", best, op("Log", share)), np.float32, ["scored"])
    graph.output("logits", logits, np.float32, ["scored", vocab_size])


def logits_of_tokens(ops: FusedOps, head: Linear, hidden: str, ids: str) -> str:
    """For each row of `hidden`, the logits of its own few `ids`, from the head's table."""
    graph = ops.graph
    rows = look_up(graph, head.weight, ops.plan.of_table(head.weight), ids)
    logits = ops.reshape(graph.op("MatMul", rows, ops.unsqueeze(hidden, 2)), [0, 0])
    return logits if head.bias is None else ops.add(logits, ops.embed(head.bias, ids))


def _logits(ops: FusedOps, head: Linear, hidden: str) -> str:
    table = head.weight
    if ops.plan.of(table) in FLOAT_TYPES or ops.plan.as_stored:
        return ops.linears(hidden, [head])[0]
    rest = replace(head, weight=replace(table, load=lambda: centred(table.load())))
    centre = ops.graph.weight(f"{head.name}.centre", lambda: table.load().mean(0)[:, None])
    return ops.add(ops.linears(hidden, [rest])[0], ops.graph.op("MatMul", hidden, centre))
