"""The transformer. Every family, format and layout is built from these functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from convert.network.architecture import Architecture, Attention, FeedForward, Norm, Stack
from convert.network.biases import Biases, distances_between, padding_bias
from convert.network.ops import Ops, Tensor

# (layer, attention, query, key, value) -> attended. The layouts differ in how this caches.
SelfAttend = Callable[[int, Attention, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Source:
    """What a decoder sees of its input."""

    cache: Sequence[Tensor]  # each layer's keys, then its values
    bias: Tensor


def encode(ops: Ops, stack: Stack, ids: Tensor, mask: Tensor) -> Tensor:
    positions = ops.indices(ids, 1)
    distances = distances_between(ops, positions, positions)
    biases = Biases(ops, distances, causal=False, padding=padding_bias(ops, mask, ids))
    if stack.positions is not None and stack.positions.padding_id is not None:
        positions = ops.add(ops.running_sum(ops.differs(ids, stack.positions.padding_id)), -1)

    def attend(_: int, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = (by_head(ops, part, attention) for part in (key, value))
        return ops.attend(query, key, value, biases.of(attention), attention)

    return run_stack(ops, stack, ids, positions, attend, None)


def cross_cache(ops: Ops, architecture: Architecture, encoded: Tensor) -> list[Tensor]:
    return [
        by_head(ops, part, attention)
        for attention in architecture.cross_attentions
        for part in ops.linears(encoded, [attention.key, attention.value])
    ]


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

    def residual(x: Tensor, norm: Norm, block: Callable[[Tensor], Tensor]) -> Tensor:
        if stack.norm_first:
            return ops.add(x, block(ops.norm(x, norm)))
        return ops.norm(ops.add(x, block(x)), norm)

    x = _embed(ops, stack, ids, positions)
    rotation = _rotation(ops, stack, positions)
    for index, layer in enumerate(stack.layers):
        own, cross = layer.self_attention, layer.cross_attention
        x = residual(x, own.norm, partial(_self_attention, ops, own, rotation, attend, index))
        if cross is not None and source is not None:
            x = residual(x, cross.norm, partial(_cross_attention, ops, cross, source, index))
        if select is not None and index == len(stack.layers) - 1:
            x = select(x)
        x = residual(x, layer.feed_forward.norm, partial(_feed_forward, ops, layer.feed_forward))
    return x if stack.final_norm is None else ops.norm(x, stack.final_norm)


def logits_of(ops: Ops, architecture: Architecture, hidden: Tensor) -> Tensor:
    return ops.linears(scaled(ops, hidden, architecture.output_scale), [architecture.head])[0]


def by_head(ops: Ops, x: Tensor, attention: Attention) -> Tensor:
    """Keys or values, from [batch, tokens, width] to [batch, kv heads, tokens, head size]."""
    return ops.permute(ops.regroup(x, (attention.kv_heads, attention.head_size)), (0, 2, 1, 3))


def scaled(ops: Ops, x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else ops.multiply(x, float(scale))


def _embed(ops: Ops, stack: Stack, ids: Tensor, positions: Tensor) -> Tensor:
    x = scaled(ops, ops.embed(stack.embedding, ids), stack.embedding_scale)
    if (table := stack.positions) is not None:
        if table.padding_id is not None:
            counted = ops.multiply(ops.add(positions, 1), ops.differs(ids, table.padding_id))
            positions = ops.add(counted, -1)
        x = ops.add(x, ops.embed(table.table, ops.add(positions, table.offset)))
    return x if stack.embedding_norm is None else ops.norm(x, stack.embedding_norm)


def _rotation(ops: Ops, stack: Stack, positions: Tensor) -> tuple[Tensor, Tensor] | None:
    if stack.rotary is None:
        return None
    cos, sin = ops.cos_sin(ops.unsqueeze(positions, 2), ops.constant(stack.rotary.frequencies))
    return scaled(ops, cos, stack.rotary.scale), scaled(ops, sin, stack.rotary.scale)


def _self_attention(
    ops: Ops,
    attention: Attention,
    rotation: tuple[Tensor, Tensor] | None,
    attend: SelfAttend,
    index: int,
    x: Tensor,
) -> Tensor:
    def position(part: Tensor, heads: int, norm: Norm | None) -> Tensor:
        size = attention.head_size
        if norm is not None:
            part = ops.regroup(ops.norm(ops.regroup(part, (heads, size)), norm), (heads * size,))
        return part if rotation is None else ops.rotate(part, *rotation, heads, size)

    query, key, value = ops.linears(x, [attention.query, attention.key, attention.value])
    query = position(query, attention.heads, attention.query_norm)
    key = position(key, attention.kv_heads, attention.key_norm)
    return ops.linears(attend(index, attention, query, key, value), [attention.output])[0]


def _cross_attention(
    ops: Ops, attention: Attention, source: Source, index: int, x: Tensor
) -> Tensor:
    (query,) = ops.linears(x, [attention.query])
    key, value = source.cache[2 * index : 2 * index + 2]
    attended = ops.attend(query, key, value, source.bias, attention)
    return ops.linears(attended, [attention.output])[0]


def _feed_forward(ops: Ops, block: FeedForward, x: Tensor) -> Tensor:
    if block.gate is None:
        inner = ops.activate(ops.linears(x, [block.up])[0], block.activation)
    else:
        gate, up = ops.linears(x, [block.gate, block.up])
        inner = ops.multiply(ops.activate(gate, block.activation), up)
    return ops.linears(inner, [block.down])[0]
