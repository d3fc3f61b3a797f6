"""`Ops` as ONNX Runtime's fused operators, with attention that writes its cache in place."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from convert.emit.graph import MICROSOFT, Graph
from convert.emit.onnx_ops import OnnxOps
from convert.emit.products import StoredBlocks, float_product, look_up
from convert.network.architecture import Activation, Attention, Linear, Norm, Weight, join
from convert.precision.blocks import stack
from convert.precision.plan import BITS, Plan

FAST_OPSET = 24


class Append(NamedTuple):
    """Where a step's tokens go in each row of the cache."""

    past_lengths: str
    new_lengths: str
    distances: str


class CachedAttention(NamedTuple):
    query: str
    key: str
    value: str
    past: Sequence[str]  # the cache's keys and values
    bias: str
    attention: Attention
    append: Append


@dataclass(frozen=True)
class Storage:
    """How weights are stored. The graphs of all providers share one, and so share the weights."""

    plan: Plan
    tables: Sequence[Weight]
    head: Weight  # stored by rows like a table, since rescoring looks them up
    quantized: dict[tuple[Linear, ...], list[tuple[list[Linear], StoredBlocks]]] = field(
        default_factory=dict
    )


def cached_head_size(attention: Attention) -> int:
    """GroupQueryAttention takes only multiples of 8, so other heads are padded with zeros."""
    return -(-attention.head_size // 8) * 8


class FusedOps(OnnxOps, ABC):
    """What the providers' graphs share. Only weights and their products are ever narrow."""

    has_fp16: bool

    def __init__(self, graph: Graph, storage: Storage) -> None:
        super().__init__(graph, storage.tables)
        self.storage = storage
        self.plan = storage.plan

    def embed(self, table: Weight, ids: str) -> str:
        precision = self.plan.of_table(table) if table in self.tables else "fp32"
        return look_up(self.graph, table, precision, ids)

    def linears(self, x: str, layers: Sequence[Linear]) -> list[str]:
        outputs = []
        for precision, group in groupby(layers, lambda layer: self.plan.of(layer.weight)):
            alike = tuple(group)
            if precision in BITS:
                products = [
                    (part, blocks.product(self.graph, x)) for part, blocks in self._quantized(alike)
                ]
            else:
                weight = join(alike).weight
                is_table = weight in self.tables or weight is self.storage.head
                y = float_product(
                    self.graph, x, weight, precision, is_table=is_table, has_fp16=self.has_fp16
                )
                products = [(list(alike), y)]
            for part, y in products:
                outputs += self.split(self.add_bias(y, join(part)), part)
        return outputs

    def norm(self, x: str, norm: Norm) -> str:
        if norm.bias is not None:
            return super().norm(x, norm)
        weight = self.constant(norm.weight)
        return self.graph.op("RMSNormalization", x, weight, epsilon=float(norm.epsilon))

    def activate(self, x: str, activation: Activation) -> str:
        if activation == "relu":
            return super().activate(x, activation)
        if activation == "silu":
            return self.graph.op("QuickGelu", x, domain=MICROSOFT, alpha=1.0)
        return self.graph.op("Gelu", x, approximate="none" if activation == "gelu" else "tanh")

    def rotate(self, x: str, cos: str, sin: str, heads: int, head_size: int) -> str:
        return self.graph.op("RotaryEmbedding", x, cos, sin, num_heads=heads)

    def attend(self, query: str, key: str, value: str, bias: str, attention: Attention) -> str:
        query = self.heads_first(query, attention.heads)
        mixed = self.graph.op("Attention", query, key, value, bias, scale=float(attention.scale))
        return self.tokens_first(mixed)

    def attend_cached(self, step: CachedAttention) -> list[str]:
        """Append the keys and values, and attend. Gives the result, then the cache's two planes."""
        size, padded = step.attention.head_size, cached_head_size(step.attention)
        query, key, value = (self._resize_heads(part, size, padded) for part in step[:3])
        mixed, *present = self._append_and_attend(step._replace(query=query, key=key, value=value))
        return [self._resize_heads(mixed, padded, size), *present]

    def heads_first(self, x: str, heads: int) -> str:
        return self.permute(self.regroup(x, (heads, -1)), (0, 2, 1, 3))

    def tokens_first(self, x: str) -> str:
        return self.regroup(self.permute(x, (0, 2, 1, 3)), (-1,))

    @abstractmethod
    def _append_and_attend(self, step: CachedAttention) -> list[str]: ...

    def _resize_heads(self, x: str, size: int, new_size: int) -> str:
        if size == new_size:
            return x
        pads = self.graph.literal([0] * 7 + [new_size - size])  # a negative pad cuts
        return self.regroup(self.graph.op("Pad", self.regroup(x, (-1, size)), pads), (-1,))

    def _quantized(self, layers: tuple[Linear, ...]) -> list[tuple[list[Linear], StoredBlocks]]:
        """The layers as one product or, if a checkpoint ordered their inputs apart, one each."""
        if layers not in self.storage.quantized:
            blocks = [self.plan.blocks(layer.weight) for layer in layers]
            parts = [([layer], own) for layer, own in zip(layers, blocks, strict=True)]
            if all(own.reads_like(blocks[0]) for own in blocks):
                parts = [(list(layers), stack(blocks))]
            self.storage.quantized[layers] = [
                (part, StoredBlocks.write(self.graph.weights, join(part).name, own))
                for part, own in parts
            ]
        return self.storage.quantized[layers]
