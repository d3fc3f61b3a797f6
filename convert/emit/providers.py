"""Where the CPU's graphs and CUDA's differ: attention, and products of bytes."""

from onnx import TensorProto

from convert.emit.fused_ops import CachedAttention, FusedOps, cached_head_size
from convert.emit.graph import MICROSOFT
from convert.emit.integer_products import StoredChannels
from convert.network.architecture import Attention
from convert.network.transformer import scaled


class CpuOps(FusedOps):
    """GroupQueryAttention costs by the slots in use, where Attention costs by the capacity."""

    has_fp16 = False
    _lengths: list[str] | None = None

    def attend(self, query: str, key: str, value: str, bias: str, attention: Attention) -> str:
        if attention.kv_heads != attention.heads:
            return super().attend(query, key, value, bias, attention)
        # The kernel for a single token is used only with a scale of one.
        inputs = scaled(self, query, attention.scale), key, value, "", "", bias
        return self.graph.op(
            "MultiHeadAttention", *inputs, domain=MICROSOFT, num_heads=attention.heads, scale=1.0
        )

    def _times_channels(self, x: str, channels: StoredChannels) -> str:
        return channels.product_of_bytes(self.graph, x)

    def _append_and_attend(self, step: CachedAttention) -> list[str]:
        append, attention = step.append, step.attention
        if self._lengths is None:
            last_slots = self.add(self.add(append.past_lengths, append.new_lengths), -1)
            self._lengths = [
                self.graph.op("Cast", length, to=TensorProto.INT32)
                for length in (last_slots, self.length(append.distances, 2), append.new_lengths)
            ]
        last, total, new = self._lengths
        joined, *others = {self.graph.input_to("Split", part) for part in step[:3]}
        parts = [joined, "", ""] if joined and not others else step[:3]  # it can split them itself
        return self.graph.ops(
            "GroupQueryAttention",
            [*parts, *step.past, last, total, *[""] * 3, step.bias, *[""] * 5, new],
            3,
            domain=MICROSOFT,
            num_heads=attention.heads,
            kv_num_heads=attention.kv_heads,
            scale=float(attention.scale),
        )


class CudaOps(FusedOps):
    """TensorScatter reads where to write from the device, so a captured step can be replayed."""

    has_fp16 = True

    def _times_channels(self, x: str, channels: StoredChannels) -> str:
        return channels.product_as_blocks(self.graph, x)

    def _append_and_attend(self, step: CachedAttention) -> list[str]:
        attention, op = step.attention, self.graph.op
        heads, kv_heads = attention.heads, attention.kv_heads
        present = [
            op(
                "TensorScatter",
                past,
                self.heads_first(new, kv_heads),
                step.append.past_lengths,
                axis=2,
            )
            for past, new in zip(step.past, (step.key, step.value), strict=True)
        ]
        if heads == kv_heads:
            return [self.attend(step.query, present[0], present[1], step.bias, attention), *present]
        # Not every CUDA kernel takes grouped heads in fp32 with a mask, so a group's heads become
        # more tokens of one head.
        size = cached_head_size(attention)
        query = self.reshape(self.heads_first(step.query, heads), [0, kv_heads, -1, size])
        bias = self.concat([step.bias] * (heads // kv_heads), 2)
        mixed = op("Attention", query, *present, bias, scale=float(attention.scale))
        return [self.tokens_first(self.reshape(mixed, [0, heads, -1, size])), *present]
