"""The three graphs of the fast layout. Each layer's weights belong to one of them only."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx_ir import Value

from convert.emit.emitted import Emitted
from convert.emit.onnx.cpu_ops import CpuOps
from convert.emit.onnx.cuda_helpers import HELPERS
from convert.emit.onnx.cuda_ops import CudaOps
from convert.emit.onnx.float_matmul import table_key
from convert.emit.onnx.fused_ops import (
    FAST_OPSET,
    Append,
    CachedAttention,
    FusedOps,
    Storage,
    cached_head_size,
)
from convert.emit.onnx.graph import Axes, Graph
from convert.emit.onnx.int8_cache_ops import Int8CacheOps
from convert.emit.onnx.lm_head import output_scores
from convert.emit.onnx.shortlist import output_scores_or_shortlist
from convert.emit.onnx.staged_encoder import encode_in_stages
from convert.emit.onnx.weight_file import WEIGHTS_FILE, WeightFile
from convert.network import transformer
from convert.network.architecture import Architecture, Attention
from convert.network.biases import Biases
from convert.quantize.folding import fold
from convert.quantize.plan import Plan
from runtime.backends.fast.kv_cache import cache_names
from runtime.bundle.manifest import CacheShape
from runtime.bundle.ports import ALIGNMENT
from runtime.core.request import FEATURES


def write_fast(
    architecture: Architecture, plan: Plan, folder: Path, on_write: Callable[[int], object]
) -> Emitted:
    builders: dict[str, Callable[[FusedOps, Architecture], None]] = {"decoder_with_past": _step}
    if architecture.encoder is not None:
        builders = {"encoder": _encoder, "decoder_init": _decoder_init} | builders
    architecture, plan = fold(architecture, plan)
    storage = Storage(plan, architecture.tables, architecture.head.weight)
    files: dict[str, dict[str, str]] = {"cpu": {}, "cuda": {}}

    with WeightFile(folder / WEIGHTS_FILE, on_write) as weights:

        @contextmanager
        def writing(provider: str, name: str) -> Iterator[Graph]:
            graph = Graph(weights, FAST_OPSET)
            yield graph
            files[provider][name] = name + (".onnx" if provider == "cpu" else f".{provider}.onnx")
            graph.save(folder / files[provider][name])

        for provider, ops in (
            ("cpu", Int8CacheOps if plan.cache_scales else CpuOps),
            ("cuda", CudaOps),
        ):
            for name, build in builders.items():
                with writing(provider, name) as graph:
                    build(ops(graph, storage), architecture)
        for helper in HELPERS:
            with writing("cuda", helper.__name__) as graph:
                helper(graph)
        if plan.draft is not None:
            copy, draft = fold(architecture, plan.draft)
            with writing("cpu", "draft") as graph:
                _step(CpuOps(graph, replace(storage, plan=draft)), copy)

    table = architecture.decoder.table
    return Emitted(files, weights.embeddings(table_key(table, plan.of_table(table))))


def cache_shapes(
    architecture: Architecture, in_int8: Container[str] = ()
) -> tuple[CacheShape, CacheShape | None]:
    """Of the KV cache of self-attention, and of cross-attention if there is any."""
    layers = architecture.decoder.layers
    own, cross = layers[0].self_attention, layers[0].cross_attention

    def shape(attention: Attention, head_size: int) -> CacheShape:
        is_int8 = attention.output.name in in_int8
        return CacheShape(
            len(layers), attention.kv_heads, head_size, "int8" if is_int8 else "float32"
        )

    return shape(own, cached_head_size(own)), shape(cross, cross.head_size) if cross else None


def _encoder(ops: FusedOps, architecture: Architecture) -> None:
    stack, graph = architecture.encoder, ops.graph
    assert stack is not None
    if front_end := architecture.front_end:
        axes: Axes = ["batch", front_end.mel_bands, front_end.frames]
        hidden = transformer.encode_audio(ops, stack, graph.input(FEATURES, np.float32, axes))
    else:
        ids = graph.input("input_ids", np.int64, ["batch", "source"])
        mask = graph.input("attention_mask", np.int64, ["batch", "source"])
        hidden = encode_in_stages(ops, stack, ids, mask)
    graph.output("last_hidden_state", hidden, np.float32, ["batch", "tokens", "width"])


def _decoder_init(ops: FusedOps, architecture: Architecture) -> None:
    graph, shape = ops.graph, cache_shapes(architecture, ops.cache_scales)[1]
    assert shape is not None
    width = architecture.cross_attentions[0].key.weight.shape[1]
    encoded = graph.input("encoder_hidden_states", np.float32, ["batch", "source", width])
    cache = transformer.cross_cache(ops, architecture, encoded, ops.to_cache)
    _cache_outputs(ops, "cross", shape, "source", cache)


def _step(ops: FusedOps, architecture: Architecture) -> None:
    graph = ops.graph
    own, cross = cache_shapes(architecture, ops.cache_scales)
    ids = graph.input("input_ids", np.int64, ["batch", "tokens"])
    positions = graph.input("position_ids", np.int64, ["batch", "tokens"])
    append = Append(
        graph.input("past_lengths", np.int64, ["batch"]),
        graph.input("new_lengths", np.int64, ["batch"]),
        graph.input("distances", np.int64, ["batch", "tokens", "slots"]),
    )
    ops.begin_step(append)
    scored = graph.input("scored", np.int64, ["scored"])
    past = _cache_inputs(ops, "past", own, "capacity")
    source = None
    if cross is not None:
        mask = graph.input("source_mask", np.int64, ["batch", "source"])
        bias = ops.source_bias(mask, ids, cross.heads * cross.head_size)
        source = transformer.Source(_cache_inputs(ops, "cross", cross, "source"), bias)
    if architecture.front_end:
        ops.aligned_rows = graph.input("aligned_rows", np.int64, ["aligned"], default=[])
    biases, present = Biases(ops, append.distances, causal=True), []

    def attend(index: int, attention: Attention, query: Value, key: Value, value: Value) -> Value:
        cache, bias = past[2 * index : 2 * index + 2], biases.of(attention)
        step = CachedAttention(query, key, value, cache, bias, attention)
        mixed, *cached_tensors = ops.attend_cached(step)
        present.extend(cached_tensors)
        return mixed

    head = architecture.head
    width = head.weight.shape[1]

    def select(x: Value) -> Value:
        return ops.unsqueeze(graph.op("Gather", ops.reshape(x, [-1, width]), scored), 0)

    stack = architecture.decoder
    hidden = transformer.run_stack(ops, stack, ids, positions, attend, source, select)
    hidden = transformer.scaled(ops, ops.reshape(hidden, [-1, width]), architecture.output_scale)
    if isinstance(ops, CpuOps) and ops.plan.shortlists:
        output_scores_or_shortlist(ops, head, hidden)
    else:
        output_scores(ops, head, hidden)
    _cache_outputs(ops, "present", own, "capacity", present)
    if cross is not None and ops.rewritten_cross:
        _cache_outputs(ops, "cross_present", cross, "source", ops.rewritten_cross)
    if source is not None and source.alignments and not ops.plan.is_draft:
        axes = ["aligned", "alignment_heads", "tokens", "source"]
        graph.output(ALIGNMENT, ops.concat(source.alignments, 1), np.float32, axes)


def _cache_inputs(ops: FusedOps, prefix: str, shape: CacheShape, slots: str) -> list[Value]:
    names = cache_names(prefix, shape.layers)
    return [
        ops.graph.input(name, np.dtype(shape.dtype).type, _axes(shape, slots)) for name in names
    ]


def _cache_outputs(
    ops: FusedOps, prefix: str, shape: CacheShape, slots: str, tensors: list[Value]
) -> None:
    for name, cached in zip(cache_names(prefix, shape.layers), tensors, strict=True):
        ops.graph.output(name, cached, np.dtype(shape.dtype).type, _axes(shape, slots))


def _axes(shape: CacheShape, slots: str) -> list[int | str]:
    return ["batch", shape.heads, slots, shape.head_size]
