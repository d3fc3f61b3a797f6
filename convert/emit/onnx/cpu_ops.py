"""The fast layout's operators on the CPU."""

from typing import Any, NamedTuple

from onnx import TensorProto
from onnx_ir import Value

from convert.emit.onnx.fused_ops import Append, CachedAttention, FusedOps, Storage, cached_head_size
from convert.emit.onnx.graph import MICROSOFT, Graph, inputs_to
from convert.emit.onnx.quantized_matmul import StoredInt8
from convert.network.architecture import Attention
from convert.network.biases import MASKED
from convert.network.transformer import scaled


class _Source(NamedTuple):
    goes_by_length: Value
    last_slots: Value
    slots: Value
    bias: Value  # for the operator that takes no mask
    nothing: Value | None = None  # an empty tensor, as the keys and values to append


class CpuOps(FusedOps):
    """GroupQueryAttention costs by the slots in use, where Attention costs by the capacity."""

    has_fp16 = False

    def __init__(self, graph: Graph, storage: Storage) -> None:
        super().__init__(graph, storage)
        self._sources: dict[Value, _Source] = {}  # by their mask
        self._lengths: list[Value] = []
        self._angles: list[Value] = []

    def add(self, a: Value, b: Value | int) -> Value:
        if isinstance(b, Value) and b in self.by_row:
            return self.graph.op("GatedAdd", a, *self.by_row[b], domain=MICROSOFT)
        return super().add(a, b)

    def source_bias(self, mask: Value, ids: Value) -> Value:
        op = self.graph.op
        last = op("ArgMax", mask, axis=1, keepdims=0, select_last_index=1)
        # The mask has this many ones only if all padding is on the right and each row has one
        # new token, which is what GroupQueryAttention needs here.
        most = self.add(op("ReduceSum", last, keepdims=0), op("Size", ids))
        goes_by_length = op("Equal", op("ReduceSum", mask, keepdims=0), most)
        padding, last, slots = self._as_int32(mask, last, op("Shape", mask, start=1))
        self._sources[padding] = _Source(
            goes_by_length, last, slots, super().source_bias(mask, ids)
        )
        return padding

    def attend(
        self, query: Value, key: Value, value: Value, bias: Value, attention: Attention
    ) -> Value:
        graph, heads, source = self.graph, attention.heads, self._sources.get(bias)
        if attention.kv_heads != heads:
            return super().attend(query, key, value, source.bias if source else bias, attention)
        query = scaled(self, query, attention.scale)  # the one-token kernel needs a scale of 1
        settings: dict[str, Any] = {"domain": MICROSOFT, "num_heads": heads, "scale": 1.0}
        if source is None:
            return graph.op("MultiHeadAttention", query, key, value, None, None, bias, **settings)

        def masked() -> list[Value]:
            inputs = query, key, value, None, bias
            return [graph.op("MultiHeadAttention", *inputs, mask_filter_value=MASKED, **settings)]

        if cached_head_size(attention) != attention.head_size:
            return masked()[0]
        if source.nothing is None:
            nothing = graph.op("Slice", query, *map(graph.literal, ([0], [0], [1])))
            source = self._sources[bias] = source._replace(nothing=nothing)

        def by_length() -> list[Value]:
            """Cross-attention that costs by each row's own source length, not the longest."""
            inputs = query, *[source.nothing] * 2, key, value, source.last_slots, source.slots
            return [
                graph.op("GroupQueryAttention", *inputs, causal=0, kv_num_heads=heads, **settings)
            ]

        return graph.either(source.goes_by_length, by_length, masked)[0]

    def _int8_matmul(self, x: Value, weights: StoredInt8, is_head: bool) -> Value:
        if self.plan.is_draft:
            return weights.dynamic_matmul(self.graph, x)
        is_large = is_head or not self.is_step
        y, self.by_row[y] = weights.integer_matmul(self.graph, x, is_large=is_large)
        return y

    def _append_and_attend(self, step: CachedAttention) -> list[Value]:
        append, attention, graph = step.append, step.attention, self.graph
        if not self._lengths:
            last_slots = self.add(self.add(append.past_lengths, append.new_lengths), -1)
            slots = graph.op("Shape", append.distances, start=2)
            self._lengths = self._as_int32(last_slots, slots, append.new_lengths)
        last, total, new = self._lengths
        # GroupQueryAttention can split a fused QKV and, for most head sizes, apply the rotary
        # embedding, which saves those nodes.
        parts = list(step[:3])
        turned = inputs_to("RotaryEmbedding", step.query)
        if rotates := bool(turned) and attention.head_size % 16 == 0:
            parts[:2] = turned[0], inputs_to("RotaryEmbedding", step.key)[0]
            self._angles = self._angles or self._as_tables(turned[1], turned[2], append)
        joined, *others = {tuple(inputs_to("Split", part)) for part in parts}
        qkv = [joined[0], None, None] if joined and not others else parts
        return graph.ops(
            "GroupQueryAttention",
            [
                *qkv,
                *step.past,
                last,
                total,
                *(self._angles if rotates else [None] * 3),
                step.bias,
                *[None] * 5,
                new,
            ],
            3,
            domain=MICROSOFT,
            num_heads=attention.heads,
            kv_num_heads=attention.kv_heads,
            scale=float(attention.scale),
            do_rotary=int(rotates),
        )

    def _as_tables(self, cos: Value, sin: Value, append: Append) -> list[Value]:
        """The cosine and sine tables for GroupQueryAttention, and each token's row in them.

        The tables have a row for each new token. They are padded, since the operator requires a
        row for each slot.
        """
        op, literal = self.graph.op, self.graph.literal
        pads = self.concat(
            [literal([0, 0]), op("Shape", append.distances, start=2), literal([0])], 0
        )
        tables = [op("Flatten", part, axis=2) for part in (cos, sin)]
        rows = op("Reshape", self.indices(tables[0], 0), op("Shape", cos, end=2))
        return [*(op("Pad", table, pads) for table in tables), rows]

    def _as_int32(self, *values: Value) -> list[Value]:
        return [self.graph.op("Cast", value, to=TensorProto.INT32) for value in values]
