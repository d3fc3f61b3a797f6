"""The fast layout's operators on CUDA."""

from onnx_ir import Value

from convert.emit.onnx.fused_ops import CachedAttention, FusedOps, cached_head_size
from convert.emit.onnx.quantized_matmul import StoredInt8


class CudaOps(FusedOps):
    """TensorScatter reads where to write from the device, so a captured step can be replayed."""

    has_fp16 = True
    is_on_host = False

    def _int8_matmul(self, x: Value, weights: StoredInt8, is_head: bool) -> Value:
        return weights.matmul_as_blocks(self.graph, x)

    def _append_and_attend(self, step: CachedAttention) -> list[Value]:
        attention, op = step.attention, self.graph.op
        heads, kv_heads = attention.heads, attention.kv_heads
        present = [
            op(
                "TensorScatter",
                past,
                self.heads_first(new, kv_heads),
                self.append.past_lengths,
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
