"""`Ops` as ONNX Runtime's fused operators, with attention that writes its cache in place."""

from typing import NamedTuple

from onnx import TensorProto

from convert.emit.graph import MICROSOFT
from convert.emit.onnx_ops import OnnxOps
from convert.network.architecture import Activation, Attention, Linear, Norm

FAST_OPSET = 24


class Append(NamedTuple):
    """Where a step's tokens go in each row of the cache."""

    past_lengths: str
    new_lengths: str
    distances: str


def cached_head_size(attention: Attention) -> int:
    """GroupQueryAttention takes only multiples of 8, so other heads are padded with zeros."""
    return -(-attention.head_size // 8) * 8


class FusedOps(OnnxOps):
    """What the CPU and CUDA graphs have in common."""

    def product(self, x: str, layer: Linear) -> str:
        weight = layer.weight
        if weight not in self.tables:
            return super().product(x, layer)
        # Packing reads the whole table. With a mapping of its own, that is let go afterwards.
        rows = self.graph.weight(weight.name, weight.load, alias=".head")
        return self.graph.op("Gemm", x, rows, transB=1)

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
        heads = attention.heads
        query = self.permute(self.regroup(query, (heads, -1)), (0, 2, 1, 3))
        mixed = self.graph.op("Attention", query, key, value, bias, scale=float(attention.scale))
        return self.regroup(self.permute(mixed, (0, 2, 1, 3)), (-1,))

    def attend_cached(
        self,
        new: tuple[str, str, str],
        past: tuple[str, str],
        bias: str,
        attention: Attention,
        append: Append,
    ) -> tuple[str, str, str]:
        """Append the `new` query's keys and values to `past`, and attend over the result."""
        size, padded = attention.head_size, cached_head_size(attention)
        query, key, value = (self._resize_heads(part, size, padded) for part in new)
        mixed, *present = self._append_and_attend(query, key, value, past, bias, attention, append)
        return self._resize_heads(mixed, padded, size), present[0], present[1]

    def _append_and_attend(
        self,
        query: str,
        key: str,
        value: str,
        past: tuple[str, str],
        bias: str,
        attention: Attention,
        append: Append,
    ) -> list[str]:
        raise NotImplementedError

    def _resize_heads(self, x: str, size: int, new_size: int) -> str:
        if size == new_size:
            return x
        pads = self.graph.literal([0] * 7 + [new_size - size])  # a negative pad cuts
        return self.regroup(self.graph.op("Pad", self.regroup(x, (-1, size)), pads), (-1,))


class CpuOps(FusedOps):
    """GroupQueryAttention costs by the slots in use, where Attention costs by the capacity."""

    _lengths: tuple[str, str, str] | None = None

    def _append_and_attend(
        self,
        query: str,
        key: str,
        value: str,
        past: tuple[str, str],
        bias: str,
        attention: Attention,
        append: Append,
    ) -> list[str]:
        if self._lengths is None:
            last_slots = self.add(self.add(append.past_lengths, append.new_lengths), -1)
            last, total, new = (
                self.graph.op("Cast", length, to=TensorProto.INT32)
                for length in (last_slots, self.length(append.distances, 2), append.new_lengths)
            )
            self._lengths = last, total, new
        last, total, new = self._lengths
        return self.graph.ops(
            "GroupQueryAttention",
            [query, key, value, *past, last, total, *[""] * 3, bias, *[""] * 5, new],
            3,
            domain=MICROSOFT,
            num_heads=attention.heads,
            kv_num_heads=attention.kv_heads,
            scale=float(attention.scale),
        )
