"""Small graphs with which the runtime works on a GPU's caches and logits, without copying them."""

import numpy as np
from onnx import numpy_helper

from convert.emit.onnx.graph import Graph
from convert.emit.onnx.lm_head import output_ranking, ranking, top_candidates
from runtime.core.scores import CANDIDATES


def zeros(graph: Graph) -> None:
    fill = numpy_helper.from_array(np.zeros(1, np.float32))
    value = graph.op("ConstantOfShape", graph.input("shape", np.int64, [2]), value=fill)
    graph.output("zeros", value, np.float32, ["rows", "columns"])


def move(graph: Graph) -> None:
    """target[new] = source[old], in place when the output is bound to the target."""
    source = graph.input("source", np.float32, ["source_rows", "size"])
    target = graph.input("target", np.float32, ["target_rows", "size"])
    vectors = graph.op("Gather", source, graph.input("old", np.int64, ["count"]))
    moved = graph.op("ScatterND", target, graph.input("new", np.int64, ["count", 1]), vectors)
    graph.output("moved", moved, np.float32, ["target_rows", "size"])


def mix(graph: Graph) -> None:
    """Add one member's weighted probabilities, or their logs, to an ensemble's total."""
    op = graph.op
    total = graph.input("total", np.float32, ["scored", "vocabulary"])
    logits = graph.input("logits", np.float32, ["member_rows", "member_vocabulary"])
    rows = op("Gather", logits, graph.input("rows", np.int64, ["scored"]))
    rows = op("Slice", rows, graph.literal([0, 0]), op("Shape", total))
    log_probs = op("Sub", rows, graph.input("log_sum_exps", np.float32, ["scored", 1]))
    part = op("Where", graph.input("is_mean", np.bool_, []), op("Exp", log_probs), log_probs)
    total = op("Add", total, op("Mul", part, graph.input("weight", np.float32, [])))
    graph.output("new_total", total, np.float32, ["scored", "vocabulary"])


def rank(graph: Graph) -> None:
    """An ensemble's total, as a step's scores."""
    op = graph.op
    total = graph.input("total", np.float32, ["scored", "vocabulary"])
    logits = op("Where", graph.input("is_mean", np.bool_, []), op("Log", total), total)
    count = op("Min", op("Shape", total, start=1), graph.literal([CANDIDATES]))
    values, ids = top_candidates(graph, logits, count)
    output_ranking(graph, ranking(graph, logits, values, ids), "candidates", "vocabulary")


HELPERS = (zeros, move, mix, rank)
