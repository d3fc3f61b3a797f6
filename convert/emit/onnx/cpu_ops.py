"""The fast layout's operators on the CPU."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto
from onnx_ir import Value

from convert.emit.onnx.fused_ops import Append, CachedAttention, FusedOps, Storage, cached_head_size
from convert.emit.onnx.graph import MICROSOFT, Graph, inputs_to
from convert.emit.onnx.quantized_matmul import StoredInt8
from convert.network.architecture import Attention
from convert.network.biases import MASKED
from convert.network.transformer import scaled


class Source(NamedTuple):
    goes_by_length: Value
    last_slots: Value
    slots: Value
    bias: Value  # for the operators that take no mask
    nothing: Value  # an empty tensor, as the keys and values to append


class CpuOps(FusedOps):
    """GroupQueryAttention costs by the slots in use, where Attention costs by the capacity."""

    has_fp16 = False
    is_on_host = True

    def __init__(self, graph: Graph, storage: Storage) -> None:
        super().__init__(graph, storage)
        self._sources: dict[Value | None, Source] = {}  # by their mask
        self._lengths: list[Value] = []
        self._angles: dict[Value, list[Value]] = {}  # by the cosines that they were made from

    def begin_step(self, append: Append) -> None:
        super().begin_step(append)
        last_slots = self.add(self.add(append.past_lengths, append.new_lengths), -1)
        slots = self.graph.op("Shape", append.distances, start=2)
        self._lengths = self._as_int32(last_slots, slots, append.new_lengths)

    def rotate(self, x: Value, cos: Value, sin: Value, heads: int, head_size: int) -> Value:
        if self.is_step and cos not in self._angles:
            self._angles[cos] = self._as_tables(cos, sin)
        return super().rotate(x, cos, sin, heads, head_size)

    def add(self, a: Value, b: Value | int) -> Value:
        if isinstance(b, Value) and b in self.by_row:
            return self.graph.op("GatedAdd", a, *self.by_row[b], domain=MICROSOFT)
        return super().add(a, b)

    def source_bias(self, mask: Value, ids: Value, width: int) -> Value:
        op, literal = self.graph.op, self.graph.literal
        last = op("ArgMax", mask, axis=1, keepdims=0, select_last_index=1)
        # The mask has this many ones only if all padding is on the right and each row has one
        # new token, which is what GroupQueryAttention needs here.
        most = self.add(op("ReduceSum", last, keepdims=0), op("Size", ids))
        goes_by_length = op("Equal", op("ReduceSum", mask, keepdims=0), most)
        no_tokens = self.concat([op("Shape", ids, end=1), literal([0, width])], 0)
        nothing = op("Expand", literal(0, np.float32), no_tokens)
        padding, last, slots = self._as_int32(mask, last, op("Shape", mask, start=1))
        bias = super().source_bias(mask, ids, width)
        self._sources[padding] = Source(goes_by_length, last, slots, bias, nothing)
        return padding

    def attend(
        self, query: Value, key: Value, value: Value, bias: Value | None, attention: Attention
    ) -> Value:
        graph, heads, source = self.graph, attention.heads, self._sources.get(bias)
        if source is None:
            return self._attend_within(query, key, value, bias, attention)
        if attention.kv_heads != heads:
            return super().attend(query, key, value, source.bias, attention)
        query = scaled(self, query, attention.scale)  # the one-token kernel needs a scale of 1
        settings: dict[str, Any] = {"domain": MICROSOFT, "num_heads": heads, "scale": 1.0}

        def masked() -> list[Value]:
            inputs = query, key, value, None, bias
            return [graph.op("MultiHeadAttention", *inputs, mask_filter_value=MASKED, **settings)]

        if cached_head_size(attention) != attention.head_size:
            return masked()[0]
        step = CachedAttention(
            query, key, value, [key, value], source.bias, replace(attention, scale=1)
        )
        by_length = partial(self._by_length, step, source)
        return graph.either(source.goes_by_length, by_length, masked)[0]

    def _by_length(
        self,
        step: CachedAttention,
        source: Source,
        scales: Sequence[Value | None] = (None, None),
        outputs: int = 1,
        **settings: Any,
    ) -> list[Value]:
        """Cross-attention that costs by each row's own source length, not the longest."""
        inputs = [step.query, *[source.nothing] * 2, *step.past, source.last_slots, source.slots]
        return self.graph.ops(
            "GroupQueryAttention",
            [*inputs, *[None] * 5, *scales],
            outputs,
            domain=MICROSOFT,
            causal=0,
            num_heads=step.attention.heads,
            kv_num_heads=step.attention.kv_heads,
            scale=float(step.attention.scale),
            **settings,
        )

    def _attend_within(
        self, query: Value, key: Value, value: Value, bias: Value | None, attention: Attention
    ) -> Value:
        """An encoder's attention. The operator is quickest if it splits the heads itself."""
        key, value = (inputs_to("Reshape", inputs_to("Transpose", x)[0])[0] for x in (key, value))
        # The CPU has a flash attention kernel only in this operator, and only without a bias.
        if bias is None:
            return self.graph.op(
                "MultiHeadAttention",
                query,
                key,
                value,
                domain=MICROSOFT,
                num_heads=attention.heads,
                scale=float(attention.scale),
            )
        heads: dict[str, Any] = {"q_num_heads": attention.heads, "kv_num_heads": attention.kv_heads}
        mixed = self.graph.op(
            "Attention", query, key, value, bias, scale=float(attention.scale), **heads
        )
        # ONNX infers a width of 0 here if it does not know the values' width.
        return self.regroup(mixed, (attention.heads * attention.head_size,))

    def _int8_matmul(self, x: Value, weights: StoredInt8, is_head: bool) -> Value:
        if self.plan.is_draft:
            return weights.dynamic_matmul(self.graph, x)
        is_large = is_head or not self.is_step
        y, self.by_row[y] = weights.integer_matmul(self.graph, x, is_large=is_large)
        return y

    def _append_and_attend(self, step: CachedAttention) -> list[Value]:
        return self._group_query_attention(step)

    def _group_query_attention(
        self,
        step: CachedAttention,
        scales: Sequence[Value | None] = (None, None),
        **settings: Any,
    ) -> list[Value]:
        attention, graph = step.attention, self.graph
        last, total, new = self._lengths
        # GroupQueryAttention can split a fused QKV and, for most head sizes, apply the rotary
        # embedding, which saves those nodes.
        parts = list(step[:3])
        turned = inputs_to("RotaryEmbedding", step.query)
        if rotates := bool(turned) and attention.head_size % 16 == 0:
            parts[:2] = turned[0], inputs_to("RotaryEmbedding", step.key)[0]
        joined, *others = {tuple(inputs_to("Split", part)) for part in parts}
        qkv = [joined[0], None, None] if joined and not others else parts
        return graph.ops(
            "GroupQueryAttention",
            [
                *qkv,
                *step.past,
                last,
                total,
                *(self._angles[turned[1]] if rotates else [None] * 3),
                step.bias,
                None,
                *scales,
                None,
                None,
                new,
            ],
            3,
            domain=MICROSOFT,
            num_heads=attention.heads,
            kv_num_heads=attention.kv_heads,
            scale=float(attention.scale),
            do_rotary=int(rotates),
            **settings,
        )

    def _as_tables(self, cos: Value, sin: Value) -> list[Value]:
        """The cosine and sine tables for GroupQueryAttention, and each token's row in them.

        The tables have a row for each new token. They are padded, since the operator requires a
        row for each slot.
        """
        op, literal = self.graph.op, self.graph.literal
        pads = self.concat(
            [literal([0, 0]), op("Shape", self.append.distances, start=2), literal([0])], 0
        )
        tables = [op("Flatten", part, axis=2) for part in (cos, sin)]
        rows = op("Reshape", self.indices(tables[0], 0), op("Shape", cos, end=2))
        return [*(op("Pad", table, pads) for table in tables), rows]

    def _as_int32(self, *values: Value) -> list[Value]:
        return [self.graph.op("Cast", value, to=TensorProto.INT32) for value in values]
