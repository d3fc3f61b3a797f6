"""`Ops` as ONNX Runtime's fused operators, with attention that writes its KV cache in place."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

from onnx_ir import Value
from torch import Tensor

from convert.emit.onnx.float_matmul import float_matmul, look_up, unpacked_head
from convert.emit.onnx.graph import MICROSOFT, Graph, inputs_to
from convert.emit.onnx.ops import OnnxOps
from convert.emit.onnx.quantized_linears import Parts, rotate, store_as_they_are, store_rounded
from convert.emit.onnx.quantized_matmul import ByRow, StoredBlocks, StoredInt8
from convert.network.architecture import Activation, Attention, Linear, Norm, Weight, join
from convert.network.biases import padding_bias
from convert.network.transformer import by_head
from convert.quantize.plan import FLOAT_TYPES, Plan
from convert.quantize.rounding import Rounding
from runtime.bundle.manifest import Precision

FAST_OPSET = 24


class Append(NamedTuple):
    """Where a step's tokens go in each row of the KV cache."""

    past_lengths: Value
    new_lengths: Value
    distances: Value


class CachedAttention(NamedTuple):
    query: Value
    key: Value
    value: Value
    past: Sequence[Value]  # the cached keys and values
    bias: Value
    attention: Attention


@dataclass(frozen=True)
class Storage:
    """How weights are stored. The graphs of all providers share one, and so share the weights."""

    plan: Plan
    tables: Sequence[Weight]
    head: Weight  # stored by rows like a table, since rescoring looks them up
    quantized: dict[str, Parts] = field(default_factory=dict)  # by the name of a matmul


def cached_head_size(attention: Attention) -> int:
    """GroupQueryAttention takes only multiples of 8, so other heads are padded with zeros."""
    return -(-attention.head_size // 8) * 8


class FusedOps(OnnxOps, ABC):
    """What the providers' graphs share. Only weights and matmuls take a low precision."""

    has_fp16: bool
    is_on_host: bool
    is_step = False  # whether this is decoder-with-past, which mostly takes a few tokens
    append: Append  # only there
    aligned_rows: Value  # only in a speech model's: the rows whose alignment scores are wanted

    def __init__(self, graph: Graph, storage: Storage) -> None:
        super().__init__(graph, storage.tables)
        self.storage = storage
        self.plan = storage.plan
        self.cache_scales = self.plan.cache_scales if self.is_on_host else {}
        self.by_row: dict[Value, ByRow] = {}  # matmuls whose row scaling an Add may take over
        self.rewritten_cross: list[Value] = []  # if cross-attention writes to its KV cache
        self._norms: dict[Value, tuple[Value, Norm]] = {}  # each one's input and weights

    def begin_step(self, append: Append) -> None:
        self.is_step, self.append = True, append

    def embed(self, table: Weight, ids: Value) -> Value:
        precision = self.plan.of_table(table) if table in self.tables else "fp32"
        return look_up(self.graph, table, precision, ids)

    def linears(self, x: Value, layers: Sequence[Linear]) -> list[Value]:
        outputs = []
        for precision, group in groupby(layers, lambda layer: self.plan.of(layer.weight)):
            alike = tuple(group)
            if precision not in FLOAT_TYPES:
                matmuls = self._quantized_matmuls(x, alike, precision)
            elif self.is_on_host and self.plan.shares_tied_head and alike[0].weight in self.tables:
                matmuls = [(alike, unpacked_head(self.graph, x, alike[0].weight))]
            else:
                weight = join(alike).weight
                is_table = weight in self.tables or weight is self.storage.head
                y = float_matmul(
                    self.graph, x, weight, precision, is_table=is_table, has_fp16=self.has_fp16
                )
                matmuls = [(alike, y)]
            for part, y in matmuls:
                outputs += self.split(self.add_bias(y, join(part)), part)
        return outputs

    def norm(self, x: Value, norm: Norm) -> Value:
        if norm.bias is None:
            weight = self.constant(norm.weight)
            y = self.graph.op("RMSNormalization", x, weight, epsilon=float(norm.epsilon))
        else:
            y = super().norm(x, norm)
        self._norms[y] = (x, norm)
        return y

    def activate(self, x: Value, activation: Activation) -> Value:
        if activation == "relu":
            return super().activate(x, activation)
        if activation == "silu":
            return self.graph.op("QuickGelu", x, domain=MICROSOFT, alpha=1.0)
        if activation == "gelu" and (biased := inputs_to("Add", x)):
            return self.graph.op("BiasGelu", *biased, domain=MICROSOFT)
        return self.graph.op("Gelu", x, approximate="none" if activation == "gelu" else "tanh")

    def rotate(self, x: Value, cos: Value, sin: Value, heads: int, head_size: int) -> Value:
        return self.graph.op("RotaryEmbedding", x, cos, sin, num_heads=heads)

    def attend(
        self, query: Value, key: Value, value: Value, bias: Value | None, attention: Attention
    ) -> Value:
        query = self.heads_first(query, attention.heads)
        mixed = self.graph.op("Attention", query, key, value, bias, scale=float(attention.scale))
        return self.tokens_first(mixed)

    def alignment_scores(self, query: Value, key: Value, attention: Attention) -> Value:
        """A decoding step asks for no rows, so these nodes have nothing to compute in it."""
        query, key = (self.graph.op("Gather", x, self.aligned_rows) for x in (query, key))
        query, key = self._for_float_matmul(query, key, attention)
        return super().alignment_scores(query, key, attention)

    def source_bias(self, mask: Value, ids: Value, width: int) -> Value:
        """The bias that hides a source's padding from the decoder's `ids`; `width` is a key's."""
        bias: Value = padding_bias(self, mask, ids)
        return bias

    def to_cache(self, attention: Attention, key: Value, value: Value) -> list[Value]:
        return [by_head(self, part, attention) for part in (key, value)]

    def attend_cached(self, step: CachedAttention) -> list[Value]:
        """Append to the KV cache, and attend. Gives the result, then the cached keys and values."""
        size, padded = step.attention.head_size, cached_head_size(step.attention)
        query, key, value = (self._resize_heads(part, size, padded) for part in step[:3])
        mixed, *present = self._append_and_attend(step._replace(query=query, key=key, value=value))
        return [self._resize_heads(mixed, padded, size), *present]

    def heads_first(self, x: Value, heads: int) -> Value:
        return self.permute(self.regroup(x, (heads, -1)), (0, 2, 1, 3))

    def tokens_first(self, x: Value) -> Value:
        return self.regroup(self.permute(x, (0, 2, 1, 3)), (-1,))

    @abstractmethod
    def _append_and_attend(self, step: CachedAttention) -> list[Value]: ...

    @abstractmethod
    def _int8_matmul(self, x: Value, weights: StoredInt8, is_head: bool) -> Value: ...

    def _for_float_matmul(self, query: Value, key: Value, attention: Attention) -> list[Value]:
        """Queries and cached keys in fp32, whose products are the true ones."""
        return [query, key]

    def _quantized_matmuls(
        self, x: Value, layers: Sequence[Linear], precision: Precision
    ) -> list[tuple[Sequence[Linear], Value]]:
        joined, stored, file = join(layers), self.storage.quantized, self.graph.weights
        rounding = self.plan.roundings.get(joined.name) or Rounding(precision)
        if joined.name not in stored and self.plan.as_stored:
            stored[joined.name] = store_as_they_are(file, layers)
        elif joined.name not in stored:
            stored[joined.name] = store_rounded(file, layers, rounding)
        is_head = joined.weight.name == self.storage.head.name
        x = self._smooth(x, joined, rounding.transform.smoothing)
        if rounding.transform.rotated:  # the LM head's input is [scored, width]
            x = rotate(self, x, rank=2 if is_head else 3, width=joined.weight.shape[1])

        def matmul(weights: StoredBlocks | StoredInt8) -> Value:
            if isinstance(weights, StoredBlocks):
                return weights.matmul(self.graph, x)
            return self._int8_matmul(x, weights, is_head)

        return [(part, matmul(weights)) for part, weights in stored[joined.name]]

    def _smooth(self, x: Value, layer: Linear, smoothing: Tensor | None) -> Value:
        if smoothing is None:
            return x
        key = f"{layer.name}.smoothing"
        if x not in self._norms:
            return self.multiply(x, self.graph.weight(key, lambda: smoothing))
        before, norm = self._norms[x]  # the factors fold into the norm's weights
        gain = Weight.of(f"{key}.gain", norm.weight.load() * smoothing)
        bias = norm.bias and Weight.of(f"{key}.bias", norm.bias.load() * smoothing)
        return self.norm(before, replace(norm, weight=gain, bias=bias))

    def _resize_heads(self, x: Value, size: int, new_size: int) -> Value:
        if size == new_size:
            return x
        pads = self.graph.literal([0] * 7 + [new_size - size])  # a negative pad cuts
        return self.regroup(self.graph.op("Pad", self.regroup(x, (-1, size)), pads), (-1,))
