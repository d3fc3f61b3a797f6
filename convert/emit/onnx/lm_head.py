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

_GROUP_SIZES = range(32, 65)
_LEAST_SHARE = 1e-30  # of the probability, so that its log is finite


class Ranking(NamedTuple):
    top_ids: Value
    top_logits: Value
    log_sum_exp: Value
    logits: Value
    logit_offsets: Value | None = None  # if the host finishes `logits`; see `CentredTable`


class QuantizedLogits(NamedTuple):
    """A quantized LM head's output. A row's logits are its estimates * factor + term."""

    estimates: Value
    factor: Value | None
    term: Value | None

    def scaled(self, ops: FusedOps, estimates: Value) -> Value:
        return ops.multiply(estimates, self.factor) if self.factor else estimates

    def logits(self, ops: FusedOps, estimates: Value) -> Value:
        """The logits of some of each row's estimates."""
        return ops.add(self.scaled(ops, estimates), self.term or 0)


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
    if quantized is not None:
        return _rank_quantized(ops, head, hidden, quantized)
    (logits,), vocab_size = ops.linears(hidden, [head]), head.weight.shape[0]
    best = top_tokens(ops, logits, min(CANDIDATES, vocab_size), vocab_size)
    return ranking(ops.graph, logits, *best)


def _rank_quantized(
    ops: FusedOps, head: Linear, hidden: Value, quantized: QuantizedLogits
) -> Ranking:
    """Each pass over the vocabulary is bound by memory, so all else is done on the candidates."""
    graph, op, vocab_size = ops.graph, ops.graph.op, head.weight.shape[0]
    count, precise = min(CANDIDATES, vocab_size), min(SHORTLIST, vocab_size)
    centred_logits = quantized.scaled(ops, quantized.estimates)
    rough, ids = top_tokens(ops, centred_logits, count, vocab_size)
    offsets = quantized.term or ops.multiply(_first(graph, rough), 0.0)
    # Rounding in the LM head changes the most tokens, so its best few are computed again in float.
    best = op("Gather", ids, graph.literal(range(precise)), axis=1)
    others = op("Gather", rough, graph.literal(range(precise, count)), axis=1)
    values = ops.concat([logits_of_tokens(ops, head, hidden, best), ops.add(others, offsets)], 1)

    # All the other tokens count in the log-sum-exp as one more logit.
    rest = ops.add(ops.add(_first(graph, rough), offsets), _log_rest(graph, centred_logits, ids))
    terms = ops.concat([values, rest], 1)
    log_sum_exp = _log_sum_exp(graph, terms, top_candidates(graph, terms, graph.literal([1]))[1])

    values, ids = in_order(graph, values, ids, count)
    if ops.is_on_host:
        return Ranking(ids, values, log_sum_exp, centred_logits, offsets)
    logits = op("ScatterElements", ops.add(centred_logits, offsets), ids, values, axis=1)
    return Ranking(ids, values, log_sum_exp, logits)


def _log_rest(graph: Graph, logits: Value, ids: Value) -> Value:
    """The log of the probability outside `ids`, over that of the first of them."""
    op = graph.op
    shares = op("GatherElements", op("Softmax", logits), ids, axis=1)
    # Unlike a matmul, this sums in the same order for any number of rows.
    inside = _first(graph, op("CumSum", shares, graph.literal(1), reverse=1))
    whole, least = (graph.literal(share, np.float32) for share in (1, _LEAST_SHARE))
    return op("Log", op("Div", op("Max", op("Sub", whole, inside), least), _first(graph, shares)))


def logits_of_tokens(ops: FusedOps, head: Linear, hidden: Value, ids: Value) -> Value:
    """For each row of `hidden`, the logits of its own few `ids`, from the LM head's float table."""
    graph = ops.graph
    rows = look_up(graph, head.weight, ops.plan.of_table(head.weight), ids)
    logits = ops.reshape(graph.op("MatMul", rows, ops.unsqueeze(hidden, 2)), [0, -1])
    return logits if head.bias is None else ops.add(logits, ops.embed(head.bias, ids))


def top_candidates(graph: Graph, logits: Value, count: Value) -> list[Value]:
    """Their values and their indices, best first."""
    return graph.ops("TopK", [logits, count], 2)


def top_tokens(ops: FusedOps, logits: Value, count: int, vocab_size: int) -> list[Value]:
    if ops.is_on_host:
        return top_by_groups(ops.graph, logits, count, vocab_size)
    return top_candidates(ops.graph, logits, ops.graph.literal([count]))


def top_by_groups(graph: Graph, logits: Value, count: int, vocab_size: int) -> list[Value]:
    """`top_candidates`, searching only the groups with the best maxima. Quicker on the CPU."""
    op, literal = graph.op, graph.literal
    group_size = next((size for size in _GROUP_SIZES if vocab_size % size == 0), _GROUP_SIZES[0])
    if vocab_size < 4 * count * group_size:
        return top_candidates(graph, logits, literal([count]))
    if missing := -vocab_size % group_size:
        logits = op("Pad", logits, literal([0, 0, 0, missing]), literal(-np.inf, np.float32))
    size = literal(group_size)
    grouped = op("Reshape", logits, literal([0, -1, group_size]))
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
    return Ranking(ids, values, _log_sum_exp(graph, logits, _first(graph, ids)), logits)


def _log_sum_exp(graph: Graph, logits: Value, best: Value) -> Value:
    # The best logit minus its log-probability. ReduceLogSumExp is several times slower on the CPU,
    # and reductions need cuDNN on CUDA.
    op = graph.op
    logit, share = (op("GatherElements", x, best, axis=1) for x in (logits, op("Softmax", logits)))
    return op("Reshape", op("Sub", logit, op("Log", share)), graph.literal([-1]))


def _first(graph: Graph, rows: Value) -> Value:
    return graph.op("Gather", rows, graph.literal([0]), axis=1)


def output_ranking(graph: Graph, found: Ranking, count: int | str, vocab_size: int | str) -> None:
    graph.output("top_ids", found.top_ids, np.int64, ["ranked", count])
    graph.output("top_logits", found.top_logits, np.float32, ["ranked", count])
    graph.output("log_sum_exp", found.log_sum_exp, np.float32, ["ranked"])
    graph.output("logits", found.logits, np.float32, ["ranked", vocab_size])
    if found.logit_offsets is not None:
        graph.output("logit_offsets", found.logit_offsets, np.float32, ["ranked", 1])


def output_scores(ops: FusedOps, head: Linear, hidden: Value) -> None:
    vocab_size = head.weight.shape[0]
    found = rank_head(ops, head, hidden, quantized_logits(ops, head, hidden))
    output_ranking(ops.graph, found, min(CANDIDATES, vocab_size), vocab_size)
