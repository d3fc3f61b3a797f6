"""The CPU's attention over an int8 KV cache."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto
from onnx_ir import Value

from convert.emit.onnx.cpu_ops import CpuOps, Source
from convert.emit.onnx.fused_ops import Append, CachedAttention, FusedOps
from convert.network.architecture import Attention
from runtime.backends.batching import INT8_CACHE_NARROW

_QUANTIZED: dict[str, Any] = {
    "k_quant_type": "PER_CHANNEL",
    "v_quant_type": "PER_CHANNEL",
    "kv_cache_bit_width": 8,
}
_CROSS_WIDTHS = (1, 4, INT8_CACHE_NARROW)  # to which a narrow pass is padded in cross-attention


class Int8CacheOps(CpuOps):
    """GroupQueryAttention reads the bytes as they are, but once for each token.

    So a pass that is wider than `INT8_CACHE_NARROW` converts them, and attends in fp32.
    """

    def begin_step(self, append: Append) -> None:
        super().begin_step(append)
        op, literal = self.graph.op, self.graph.literal
        width = op("Shape", append.distances, start=1, end=2)
        self._is_within = {most: op("LessOrEqual", width, literal(most)) for most in _CROSS_WIDTHS}

    def to_cache(self, attention: Attention, key: Value, value: Value) -> list[Value]:
        one, zero = self.graph.literal(1, np.float32), self.graph.literal(0, np.int8)
        rounded = (
            self.graph.op("QuantizeLinear", self.graph.op("Div", part, scales), one, zero)
            for part, scales in zip((key, value), self._scales(attention, [-1]), strict=True)
        )
        return super().to_cache(attention, *rounded)

    def attend(
        self, query: Value, key: Value, value: Value, bias: Value | None, attention: Attention
    ) -> Value:
        if (source := self._sources.get(bias)) is None:
            return super().attend(query, key, value, bias, attention)
        step = CachedAttention(query, key, value, [key, value], source.bias, attention)

        def within(widths: Sequence[int]) -> list[Value]:
            if not widths:
                return [self._in_floats(step, step.past), *step.past]
            in_bytes = partial(self._cross_in_bytes, step, source, widths[0])
            fits = self._is_within[widths[0]]
            return self.graph.either(fits, in_bytes, partial(within, widths[1:]))

        mixed, *rewritten = within(_CROSS_WIDTHS)
        self.rewritten_cross += rewritten
        return mixed

    def _append_and_attend(self, step: CachedAttention) -> list[Value]:
        if step.attention.output.name not in self.cache_scales:
            return super()._append_and_attend(step)

        def wide() -> list[Value]:
            op, literal = self.graph.op, self.graph.literal
            new = self.to_cache(step.attention, step.key, step.value)
            present = [
                op("TensorScatter", *pair, self.append.past_lengths, axis=2)
                for pair in zip(step.past, new, strict=True)
            ]
            slots = op("Shape", step.bias, start=3)
            in_use = [op("Slice", part, literal([0]), slots, literal([2])) for part in present]
            return [self._in_floats(step, in_use), *present]

        def narrow() -> list[Value]:
            return self._group_query_attention(step, self._by_head(step.attention), **_QUANTIZED)

        return self.graph.either(self._is_within[INT8_CACHE_NARROW], narrow, wide)

    def _cross_in_bytes(self, step: CachedAttention, source: Source, width: int) -> list[Value]:
        """The operator takes one token a row here, so `width` tokens pose as more query heads."""
        op, literal, attention = self.graph.op, self.graph.literal, step.attention
        heads, query = attention.heads, step.query
        if width > 1:
            tokens = op("Shape", query, start=1, end=2)
            missing = op("Sub", literal([0, width]), self.concat([literal([0]), tokens], 0))
            query = op("Pad", query, missing, None, literal([1]))
            query = self.reshape(self.heads_first(query, heads), [0, 1, -1])
        posing = replace(attention, heads=heads * width)
        mixed, *present = self._by_length(
            step._replace(query=query, attention=posing),
            source,
            self._by_head(attention),
            3,
            **_QUANTIZED,
        )
        if width > 1:
            mixed = self.tokens_first(self.reshape(mixed, [0, heads, width, -1]))
            mixed = op("Slice", mixed, literal([0]), tokens, literal([1]))
        return [mixed, *present]

    def _by_head(self, attention: Attention) -> list[Value]:
        return self._scales(attention, [1, attention.kv_heads, 1, -1])

    def _in_floats(self, step: CachedAttention, cached: Sequence[Value]) -> Value:
        """The scales go on the queries and the result, which are smaller than the cache."""
        attention, op = step.attention, self.graph.op
        query, key = self._for_float_matmul(step.query, cached[0], attention)
        value = op("Cast", cached[1], to=TensorProto.FLOAT)
        mixed = FusedOps.attend(self, query, key, value, step.bias, attention)
        return op("Mul", mixed, self._by_query_head(attention)[1])

    def _for_float_matmul(self, query: Value, key: Value, attention: Attention) -> list[Value]:
        op, of_keys = self.graph.op, self._by_query_head(attention)[0]
        return [op("Mul", query, of_keys), op("Cast", key, to=TensorProto.FLOAT)]

    def _by_query_head(self, attention: Attention) -> list[Value]:
        return self._scales(attention, [-1], attention.heads // attention.kv_heads)

    def _scales(self, attention: Attention, shape: list[int], repeats: int = 1) -> list[Value]:
        """Of the keys and of the values, with each head's given `repeats` times."""
        name = attention.output.name
        return [
            self.graph.weight(
                f"{name}.cache_scales.{part}.{len(shape)}d.x{repeats}",
                scales.repeat_interleave(repeats, 0).reshape(shape).clone,
            )
            for part, scales in self.cache_scales[name]._asdict().items()
        ]
