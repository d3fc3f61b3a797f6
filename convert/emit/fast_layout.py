"""The three graphs of the fast layout. Each layer's weights belong to one of them only."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from convert.emit.fused_ops import FAST_OPSET, Append, CpuOps, FusedOps, cached_head_size
from convert.emit.graph import Graph
from convert.emit.weight_file import WeightFile
from convert.network import transformer
from convert.network.architecture import Architecture, Attention
from convert.network.biases import Biases, padding_bias
from runtime.backends.cache import cache_names
from runtime.backends.step import CANDIDATES
from runtime.bundle import CacheShape

WEIGHTS_FILE = "weights.bin"


def write_fast(
    architecture: Architecture, folder: Path, on_write: Callable[[int], object]
) -> dict[str, dict[str, str]]:
    builders: dict[str, Callable[[FusedOps, Architecture], None]] = {"decoder_with_past": _step}
    if architecture.encoder is not None:
        builders = {"encoder": _encoder, "decoder_init": _decoder_init} | builders
    tables = [stack.embedding for stack in architecture.stacks]
    with WeightFile(folder / WEIGHTS_FILE, on_write) as weights:
        for name, build in builders.items():
            graph = Graph(weights, FAST_OPSET)
            build(CpuOps(graph, tables), architecture)
            graph.save(folder / f"{name}.onnx")
    return {"cpu": {name: f"{name}.onnx" for name in builders}}


def cache_shapes(architecture: Architecture) -> tuple[CacheShape, CacheShape | None]:
    """Of self-attention, and of cross-attention if there is any."""
    layers = architecture.decoder.layers
    own, cross = layers[0].self_attention, layers[0].cross_attention
    return (
        CacheShape(layers=len(layers), heads=own.kv_heads, head_size=cached_head_size(own)),
        cross and CacheShape(layers=len(layers), heads=cross.kv_heads, head_size=cross.head_size),
    )


def _encoder(ops: FusedOps, architecture: Architecture) -> None:
    stack, graph = architecture.encoder, ops.graph
    assert stack is not None
    ids = graph.input("input_ids", np.int64, ["batch", "source"])
    mask = graph.input("attention_mask", np.int64, ["batch", "source"])
    axes: list[int | str] = ["batch", "source", stack.embedding.shape[1]]
    graph.output("last_hidden_state", transformer.encode(ops, stack, ids, mask), np.float32, axes)


def _decoder_init(ops: FusedOps, architecture: Architecture) -> None:
    graph, shape = ops.graph, cache_shapes(architecture)[1]
    assert shape is not None
    width = architecture.cross_attentions[0].key.weight.shape[1]
    encoded = graph.input("encoder_hidden_states", np.float32, ["batch", "source", width])
    cache = transformer.cross_cache(ops, architecture, encoded)
    for name, plane in zip(cache_names("cross", shape.layers), cache, strict=True):
        graph.output(name, plane, np.float32, _axes(shape, "source"))


def _step(ops: FusedOps, architecture: Architecture) -> None:
    graph = ops.graph
    own, cross = cache_shapes(architecture)
    ids = graph.input("input_ids", np.int64, ["batch", "tokens"])
    positions = graph.input("position_ids", np.int64, ["batch", "tokens"])
    append = Append(
        graph.input("past_lengths", np.int64, ["batch"]),
        graph.input("new_lengths", np.int64, ["batch"]),
        graph.input("distances", np.int64, ["batch", "tokens", "slots"]),
    )
    scored = graph.input("scored", np.int64, ["scored"])
    past = _cache_inputs(graph, "past", own, "capacity")
    source = None
    if cross is not None:
        bias = padding_bias(ops, graph.input("source_mask", np.int64, ["batch", "source"]), ids)
        source = transformer.Source(_cache_inputs(graph, "cross", cross, "source"), bias)
    biases, present = Biases(ops, append.distances, causal=True), []

    def attend(index: int, attention: Attention, query: str, key: str, value: str) -> str:
        cache, bias = (past[2 * index], past[2 * index + 1]), biases.of(attention)
        mixed, *planes = ops.attend_cached((query, key, value), cache, bias, attention, append)
        present.extend(planes)
        return mixed

    hidden = transformer.run_stack(ops, architecture.decoder, ids, positions, attend, source)
    vocab_size, width = architecture.head.weight.shape
    hidden = graph.op("Gather", ops.reshape(hidden, [-1, width]), scored)
    _output_scores(ops, transformer.logits_of(ops, architecture, hidden), vocab_size)
    for name, plane in zip(cache_names("present", own.layers), present, strict=True):
        graph.output(name, plane, np.float32, _axes(own, "capacity"))


def _output_scores(ops: FusedOps, logits: str, vocab_size: int) -> None:
    graph, count = ops.graph, min(CANDIDATES, vocab_size)
    values, ids = graph.ops("TopK", [logits, graph.literal([count])], 2)
    # The best logit minus its log-probability: several times faster than ReduceLogSumExp.
    best, share = (
        graph.op("ReduceMax", row, graph.literal([1]), keepdims=0)
        for row in (values, graph.op("Softmax", logits))
    )
    graph.output("top_ids", ids, np.int64, ["scored", count])
    graph.output("top_logits", values, np.float32, ["scored", count])
    graph.output("log_sum_exp", ops.subtract(best, graph.op("Log", share)), np.float32, ["scored"])
    graph.output("logits", logits, np.float32, ["scored", vocab_size])


def _cache_inputs(graph: Graph, prefix: str, shape: CacheShape, slots: str) -> list[str]:
    names = cache_names(prefix, shape.layers)
    return [graph.input(name, np.float32, _axes(shape, slots)) for name in names]


def _axes(shape: CacheShape, slots: str) -> list[int | str]:
    return ["batch", shape.heads, slots, shape.head_size]
