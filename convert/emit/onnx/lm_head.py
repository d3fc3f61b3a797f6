"""The LM head of decoder-with-past: the logits, their best candidates, and their log-sum-exp."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx_ir import Value

from convert.emit.onnx.float_matmul import look_up
from convert.emit.onnx.fused_ops import FusedOps
from convert.emit.onnx.graph import Graph
from convert.network.architecture import Linear
from convert.quantize.plan import FLOAT_TYPES
from convert.quantize.rounding import centred
from runtime.core.scores import CANDIDATES, SHORTLIST

_GROUP_SIZES = range(64, 15, -1)


class Ranking(NamedTuple):
    top_ids: Value
    top_logits: Value
    log_sum_exp: Value
    logits: Value


class QuantizedLogits(NamedTuple):
    """A quantized LM head's output. A row's logits are its estimates * factor + term."""

    estimates: Value
    factor: Value | None
    term: Value | None

    def logits(self, ops: FusedOps, estimates: Value) -> Value:
        """The logits of some of each row's estimates, or of all."""
        scaled = ops.multiply(estimates, self.factor) if self.factor else estimates
        return ops.add(scaled, self.term or 0)


def quantized_logits(ops: FusedOps, head: Linear, hidden: Value) -> QuantizedLogits | None:
    """None unless the LM head is quantized. `hidden` is [scored, width]."""
    table = head.weight
    if ops.plan.of(table) in FLOAT_TYPES:
        return None
    if ops.plan.as_stored:
        return QuantizedLogits(ops.linears(hidden, [head])[0], None, None)
    rest = replace(head, weight=replace(table, load=lambda: centred(table.load())))
    centre = ops.graph.weight(f"{table.name}.centre", lambda: table.load().mean(0)[:, None])
    (matmul,) = ops.linears(hidden, [rest])
    estimates, factor = ops.by_row.get(matmul, (matmul, None))
    return QuantizedLogits(estimates, factor, ops.graph.op("MatMul", hidden, centre))


def rank_head(
    ops: FusedOps, head: Linear, hidden: Value, quantized: QuantizedLogits | None
) -> Ranking:
    graph, count = ops.graph, min(CANDIDATES, head.weight.shape[0])
    if quantized is None:
        (logits,) = ops.linears(hidden, [head])
        return ranking(graph, logits, *top_candidates(graph, logits, graph.literal([count])))
    # Rounding in the LM head changes the most tokens, so its best few are computed again in float.
    _, ids = top_candidates(graph, quantized.estimates, graph.literal([count]))
    best = graph.op("Gather", ids, graph.literal(range(min(count, SHORTLIST))), axis=1)
    precise = logits_of_tokens(ops, head, hidden, best)
    logits = graph.op(
        "ScatterElements", quantized.logits(ops, quantized.estimates), best, precise, axis=1
    )
    values = graph.op("GatherElements", logits, ids, axis=1)
    return ranking(graph, logits, *in_order(graph, values, ids, count))


def logits_of_tokens(ops: FusedOps, head: Linear, hidden: Value, ids: Value) -> Value:
    """For each row of `hidden`, the logits of its own few `ids`, from the LM head's float table."""
    graph = ops.graph
    rows = look_up(graph, head.weight, ops.plan.of_table(head.weight), ids)
    logits = ops.reshape(graph.op("MatMul", rows, ops.unsqueeze(hidden, 2)), [0, -1])
    return logits if head.bias is None else ops.add(logits, ops.embed(head.bias, ids))


def top_candidates(graph: Graph, logits: Value, count: Value) -> list[Value]:
    """Their values and their indices, best first."""
    return graph.ops("TopK", [logits, count], 2)


def top_by_groups(graph: Graph, logits: Value, count: int, vocab_size: int) -> list[Value]:
    """`top_candidates`, searching only the groups with the best maxima. Quicker for many rows."""
    op, literal = graph.op, graph.literal
    sizes = [size for size in _GROUP_SIZES if vocab_size % size == 0]
    if not sizes or vocab_size < 4 * count * sizes[0]:
        return top_candidates(graph, logits, literal([count]))
    size = literal(sizes[0])
    grouped = op("Reshape", logits, literal([0, -1, sizes[0]]))
    maxima = op("ReduceMax", grouped, literal([2]), keepdims=0)
    _, groups = top_candidates(graph, maxima, literal([count]))
    near = op("GatherND", grouped, op("Unsqueeze", groups, literal([2])), batch_dims=1)
    values, places = top_candidates(graph, op("Flatten", near), literal([count]))
    group = op("GatherElements", groups, op("Div", places, size), axis=1)
    return [values, op("Add", op("Mul", group, size), op("Mod", places, size))]


def in_order(graph: Graph, values: Value, ids: Value, count: int) -> tuple[Value, Value]:
    values, order = top_candidates(graph, values, graph.literal([count]))
    return values, graph.op("GatherElements", ids, order, axis=1)


def ranking(graph: Graph, logits: Value, values: Value, ids: Value) -> Ranking:
    # The best logit minus its log-probability. ReduceLogSumExp is several times slower on the CPU,
    # and reductions need cuDNN on CUDA.
    op, first = graph.op, graph.literal(0)
    shares = op("GatherElements", op("Softmax", logits), ids, axis=1)
    best, share = (op("Gather", row, first, axis=1) for row in (values, shares))
    return Ranking(ids, values, op("Sub", best, op("Log", share)), logits)


def output_ranking(graph: Graph, found: Ranking, count: int | str, vocab_size: int | str) -> None:
    graph.output("top_ids", found.top_ids, np.int64, ["ranked", count])
    graph.output("top_logits", found.top_logits, np.float32, ["ranked", count])
    graph.output("log_sum_exp", found.log_sum_exp, np.float32, ["ranked"])
    graph.output("logits", found.logits, np.float32, ["ranked", vocab_size])


def output_scores(ops: FusedOps, head: Linear, hidden: Value) -> None:
    vocab_size = head.weight.shape[0]
    found = rank_head(ops, head, hidden, quantized_logits(ops, head, hidden))
    output_ranking(ops.graph, found, min(CANDIDATES, vocab_size), vocab_size)
