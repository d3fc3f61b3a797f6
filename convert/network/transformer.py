"""The transformer. Every family, format and layout is built from these functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from convert.network.architecture import Architecture, Attention, FeedForward, FrontEnd, Norm, Stack
from convert.network.biases import Biases, distances_between, padding_bias
from convert.network.ops import Ops, Tensor

# (layer, attention, query, key, value) -> attended. The layouts differ in how this caches.
SelfAttend = Callable[[int, Attention, Tensor, Tensor, Tensor], Tensor]
ToCache = Callable[[Attention, Tensor, Tensor], list[Tensor]]  # keys and values, as they are cached
Rotation = tuple[Tensor, Tensor]  # the cosines and sines of rotary embeddings


@dataclass(frozen=True)
class Source:
    """What a decoder sees of its input."""

    cache: Sequence[Tensor]  # each layer's keys, then its values
    bias: Tensor
    alignments: list[Tensor] = field(default_factory=list)  # the layers add their alignment scores


def encode(ops: Ops, stack: Stack, ids: Tensor, mask: Tensor) -> Tensor:
    positions, biases = encoder_context(ops, stack, ids, mask, lambda x: x)

    def attend(_: int, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attend_to_all(ops, biases.of(attention), attention, query, key, value)

    return run_stack(ops, stack, ids, positions, attend, None)


def encode_audio(ops: Ops, stack: Stack, features: Tensor) -> Tensor:
    """A spectrogram has a fixed length, so nothing is masked."""

    def attend(_: int, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attend_to_all(ops, None, attention, query, key, value)

    return run_stack(ops, stack, features, None, attend, None)


def encoder_context(
    ops: Ops, stack: Stack, ids: Tensor, mask: Tensor, in_chunk: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Biases]:
    """The positions of a chunk's tokens, and the biases with which they attend to all tokens."""
    positions = ops.indices(ids, 1)
    distances = distances_between(ops, in_chunk(positions), positions)
    biases = Biases(ops, distances, causal=False, padding=padding_bias(ops, mask, in_chunk(ids)))
    if stack.positions is not None and stack.positions.padding_id is not None:
        positions = ops.add(ops.running_sum(ops.differs(ids, stack.positions.padding_id)), -1)
    return in_chunk(positions), biases


def attend_to_all(
    ops: Ops, bias: Tensor, attention: Attention, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    key, value = (by_head(ops, part, attention) for part in (key, value))
    return ops.attend(query, key, value, bias, attention)


def cross_cache(
    ops: Ops, architecture: Architecture, encoded: Tensor, store: ToCache | None = None
) -> list[Tensor]:
    cache: list[Tensor] = []
    for attention in architecture.cross_attentions:
        parts = ops.linears(encoded, [attention.key, attention.value])
        cache += store(attention, *parts) if store else [by_head(ops, x, attention) for x in parts]
    return cache


def run_stack(
    ops: Ops,
    stack: Stack,
    ids: Tensor,
    positions: Tensor,
    attend: SelfAttend,
    source: Source | None,
    select: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """`select` picks the tokens whose output is wanted, as soon as the others are of no use."""
    x, rotation = embed(ops, stack, ids, positions), rotation_at(ops, stack, positions)
    for index, layer in enumerate(stack.layers):
        inputs = attention_inputs(ops, stack, index, x, rotation)
        attended = attend(index, layer.self_attention, *inputs)
        is_last = index == len(stack.layers) - 1
        x = finish_layer(ops, stack, index, x, attended, source, select if is_last else None)
    return final_norm(ops, stack, x)


def attention_inputs(
    ops: Ops, stack: Stack, index: int, x: Tensor, rotation: Rotation | None
) -> tuple[Tensor, Tensor, Tensor]:
    """A layer up to its self-attention: the queries, keys and values."""
    attention = stack.layers[index].self_attention

    def position(part: Tensor, heads: int, norm: Norm | None) -> Tensor:
        size = attention.head_size
        if norm is not None:
            part = ops.regroup(ops.norm(ops.regroup(part, (heads, size)), norm), (heads * size,))
        return part if rotation is None else ops.rotate(part, *rotation, heads, size)

    normed = _before_block(ops, stack, x, attention.norm)
    query, key, value = ops.linears(normed, [attention.query, attention.key, attention.value])
    query = position(query, attention.heads, attention.query_norm)
    return query, position(key, attention.kv_heads, attention.key_norm), value


def finish_layer(
    ops: Ops,
    stack: Stack,
    index: int,
    x: Tensor,
    attended: Tensor,
    source: Source | None = None,
    select: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """The rest of a layer, from its input `x` and the result of its self-attention."""
    layer = stack.layers[index]
    own, cross, block = layer.self_attention, layer.cross_attention, layer.feed_forward
    x = _after_block(ops, stack, x, ops.linears(attended, [own.output])[0], own.norm)
    if cross is not None and source is not None:
        y = _cross_attention(ops, cross, source, index, _before_block(ops, stack, x, cross.norm))
        x = _after_block(ops, stack, x, y, cross.norm)
    if select is not None:
        x = select(x)
    y = _feed_forward(ops, block, _before_block(ops, stack, x, block.norm))
    return _after_block(ops, stack, x, y, block.norm)


def final_norm(ops: Ops, stack: Stack, x: Tensor) -> Tensor:
    return x if stack.final_norm is None else ops.norm(x, stack.final_norm)


def logits_of(ops: Ops, architecture: Architecture, hidden: Tensor) -> Tensor:
    return ops.linears(scaled(ops, hidden, architecture.output_scale), [architecture.head])[0]


def by_head(ops: Ops, x: Tensor, attention: Attention) -> Tensor:
    """Keys or values, from [batch, tokens, width] to [batch, kv heads, tokens, head size]."""
    return ops.permute(ops.regroup(x, (attention.kv_heads, attention.head_size)), (0, 2, 1, 3))


def scaled(ops: Ops, x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else ops.multiply(x, float(scale))


def embed(ops: Ops, stack: Stack, ids: Tensor, positions: Tensor) -> Tensor:
    if isinstance(stack.embedding, FrontEnd):
        return _convolve(ops, stack.embedding, features=ids)
    x = scaled(ops, ops.embed(stack.embedding, ids), stack.embedding_scale)
    if (table := stack.positions) is not None:
        if table.padding_id is not None:
            counted = ops.multiply(ops.add(positions, 1), ops.differs(ids, table.padding_id))
            positions = ops.add(counted, -1)
        x = ops.add(x, ops.embed(table.table, ops.add(positions, table.offset)))
    return x if stack.embedding_norm is None else ops.norm(x, stack.embedding_norm)


def rotation_at(ops: Ops, stack: Stack, positions: Tensor) -> Rotation | None:
    if stack.rotary is None:
        return None
    cos, sin = ops.cos_sin(ops.unsqueeze(positions, 2), ops.constant(stack.rotary.frequencies))
    return scaled(ops, cos, stack.rotary.scale), scaled(ops, sin, stack.rotary.scale)


def _convolve(ops: Ops, front_end: FrontEnd, features: Tensor) -> Tensor:
    """As matmuls, which can be quantized like any other, and need no cuDNN on a GPU."""
    x = ops.permute(features, (0, 2, 1))
    for convolution in front_end.convolutions:
        (y,) = ops.linears(ops.with_neighbours(x, convolution.stride), [convolution.linear])
        x = ops.activate(y, "gelu")
    return ops.add(x, ops.constant(front_end.positions))


def _before_block(ops: Ops, stack: Stack, x: Tensor, norm: Norm) -> Tensor:
    return ops.norm(x, norm) if stack.norm_first else x


def _after_block(ops: Ops, stack: Stack, x: Tensor, y: Tensor, norm: Norm) -> Tensor:
    """The residual sum of a block's input `x` and its output `y`."""
    total = ops.add(x, y)
    return total if stack.norm_first else ops.norm(total, norm)


def _cross_attention(
    ops: Ops, attention: Attention, source: Source, index: int, x: Tensor
) -> Tensor:
    (query,) = ops.linears(x, [attention.query])
    key, value = source.cache[2 * index : 2 * index + 2]
    if attention.alignment_heads:
        source.alignments.append(ops.alignment_scores(query, key, attention))
    attended = ops.attend(query, key, value, source.bias, attention)
    return ops.linears(attended, [attention.output])[0]


def _feed_forward(ops: Ops, block: FeedForward, x: Tensor) -> Tensor:
    if block.gate is None:
        inner = ops.activate(ops.linears(x, [block.up])[0], block.activation)
    else:
        gate, up = ops.linears(x, [block.gate, block.up])
        inner = ops.multiply(ops.activate(gate, block.activation), up)
    return ops.linears(inner, [block.down])[0]
