"""The end of a step graph: the logits, their best candidates, and their log-sum-exp."""

import numpy as np

from convert.emit.fused_ops import FusedOps
from convert.emit.graph import Graph
from convert.emit.products import look_up
from convert.network.architecture import Architecture, Linear
from convert.network.transformer import scaled
from convert.precision.plan import BITS
from runtime.backends.step import CANDIDATES

_RESCORED = 16


def output_scores(ops: FusedOps, architecture: Architecture, hidden: str) -> None:
    """`hidden` is [scored, width]."""
    graph, head = ops.graph, architecture.head
    vocab_size = head.weight.shape[0]
    count = min(CANDIDATES, vocab_size)
    hidden = scaled(ops, hidden, architecture.output_scale)
    (logits,) = ops.linears(hidden, [head])
    values, ids = top_candidates(graph, logits, graph.literal([count]))
    if ops.plan.of(head.weight) in BITS and count > _RESCORED:
        logits, values, ids = _rescore(ops, head, hidden, logits, values, ids, count)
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


def _rescore(
    ops: FusedOps, head: Linear, hidden: str, logits: str, values: str, ids: str, count: int
) -> tuple[str, str, str]:
    """A quantized head causes most changed tokens, so its best few are computed again."""
    graph = ops.graph
    sizes = graph.literal([_RESCORED, count - _RESCORED])
    best_ids, _ = graph.ops("Split", [ids, sizes], 2, axis=1)
    _, other_values = graph.ops("Split", [values, sizes], 2, axis=1)
    rows = look_up(graph, head.weight, ops.plan.of_table(head.weight), best_ids)
    precise = ops.reshape(graph.op("MatMul", rows, ops.unsqueeze(hidden, 2)), [0, -1])
    if head.bias is not None:
        precise = ops.add(precise, ops.embed(head.bias, best_ids))
    merged = ops.concat([precise, other_values], 1)
    values, order = top_candidates(graph, merged, graph.literal([count]))
    logits = graph.op("ScatterElements", logits, best_ids, precise, axis=1)
    return logits, values, graph.op("GatherElements", ids, order, axis=1)
