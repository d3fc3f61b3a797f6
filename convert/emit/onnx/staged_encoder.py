"""The fast layout's encoder, which runs whole or one stage on one chunk of tokens at a time.

Stage 0 embeds the tokens. Stage n finishes layer n, counting from 1. Each stage but the last also
computes the next layer's queries, keys and values, and gives them beside its hidden states as the
next stage's `state`. Attention then needs memory by the chunk's length times the source's.
"""

from functools import partial

import numpy as np
from onnx_ir import Value

from convert.emit.onnx.fused_ops import FusedOps
from convert.emit.onnx.ops import END
from convert.network import transformer
from convert.network.architecture import Stack


def stage_count(stack: Stack) -> int:
    return len(stack.layers) + 1


def encode_in_stages(ops: FusedOps, stack: Stack, ids: Value, mask: Value) -> Value:
    graph = ops.graph
    # Each If has a flag of its own. One that the graph computed would make a GPU synchronise.
    is_whole = graph.input("whole", np.bool_, [], default=True)
    runs = [graph.input(f"run_stage.{n}", np.bool_, [], True) for n in range(stage_count(stack))]
    start = graph.input("chunk_start", np.int64, [1], default=[0])
    end = graph.input("chunk_end", np.int64, [1], default=[END])
    state = graph.input("state", np.float32, ["rows", "length", "size"], np.zeros((1, 1, 1)))
    first = stack.layers[0].self_attention
    widths = [
        stack.table.shape[1],
        *(x.weight.shape[0] for x in (first.query, first.key, first.value)),
    ]
    bounds = np.cumsum([0, *widths]).tolist()

    def in_chunk(x: Value) -> Value:
        return graph.op("Slice", x, start, end, graph.literal([1]))

    def of_state(part: int) -> Value:
        """Its hidden states, queries, keys or values."""
        return graph.op(
            "Slice", state, *(graph.literal([at]) for at in (*bounds[part : part + 2], 2))
        )

    positions, biases = transformer.encoder_context(ops, stack, ids, mask, in_chunk)
    rotation = transformer.rotation_at(ops, stack, positions)
    # Outside the stages, so that layers which are alike share one.
    layer_biases = [biases.of(layer.self_attention) for layer in stack.layers]

    def with_next_inputs(x: Value, index: int) -> list[Value]:
        if index == len(stack.layers):
            return [transformer.final_norm(ops, stack, x)]
        return [x, *transformer.attention_inputs(ops, stack, index, x, rotation)]

    def embed() -> list[Value]:
        return with_next_inputs(transformer.embed(ops, stack, in_chunk(ids), positions), 0)

    def take_state() -> list[Value]:
        return graph.ops("Split", [in_chunk(state), graph.literal(widths)], len(widths), axis=2)

    def finish_layer(index: int, values: list[Value]) -> list[Value]:
        (x, query, key, value), attention = values, stack.layers[index].self_attention
        attend = partial(transformer.attend_to_all, ops, layer_biases[index], attention, query)
        (attended,) = graph.either(
            is_whole, lambda: [attend(key, value)], lambda: [attend(of_state(2), of_state(3))]
        )
        return with_next_inputs(transformer.finish_layer(ops, stack, index, x, attended), index + 1)

    def skip_layer(index: int, values: list[Value]) -> list[Value]:
        return values if index + 1 < len(stack.layers) else [ops.concat(values, 2)]

    values = graph.either(runs[0], embed, take_state)
    for index in range(len(stack.layers)):
        values = graph.either(
            runs[index + 1],
            partial(finish_layer, index, values),
            partial(skip_layer, index, values),
        )
    return values[0]
