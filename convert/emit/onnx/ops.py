"""`Ops` as ONNX nodes from the default domain, which any runtime can run."""

import math
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto
from onnx_ir import Value

from convert.emit.onnx.graph import Graph
from convert.network.architecture import Activation, Attention, Linear, Norm, Weight, join

STANDARD_OPSET = 17
END = 1 << 30  # for a slice that runs to the end of an axis


class OnnxOps:
    def __init__(self, graph: Graph, tables: Sequence[Weight]) -> None:
        self.graph = graph
        self.tables = tables  # the embeddings, whose stored rows a tied head must share

    def constant(self, weight: Weight) -> Value:
        return self.graph.weight(weight.name, weight.load)

    def embed(self, table: Weight, ids: Value) -> Value:
        return self.graph.op("Gather", self.constant(table), ids)

    def linears(self, x: Value, layers: Sequence[Linear]) -> list[Value]:
        joined = join(layers)
        return self.split(self.add_bias(self._matmul(x, joined), joined), layers)

    def _matmul(self, x: Value, layer: Linear) -> Value:
        weight, graph = layer.weight, self.graph
        if weight in self.tables:
            return graph.op("MatMul", x, graph.op("Transpose", self.constant(weight)))
        return graph.op("MatMul", x, graph.weight(f"{weight.name}.T", lambda: weight.load().T))

    def add_bias(self, x: Value, layer: Linear) -> Value:
        return x if layer.bias is None else self.add(x, self.constant(layer.bias))

    def split(self, x: Value, layers: Sequence[Linear]) -> list[Value]:
        if len(layers) == 1:
            return [x]
        sizes = self.graph.literal([layer.weight.shape[0] for layer in layers])
        return self.graph.ops("Split", [x, sizes], len(layers), axis=-1)

    def norm(self, x: Value, norm: Norm) -> Value:
        op, weight = self.graph.op, self.constant(norm.weight)
        if norm.bias is not None:
            bias = self.constant(norm.bias)
            return op("LayerNormalization", x, weight, bias, epsilon=norm.epsilon)
        # ONNX Runtime knows this pattern, and fuses it.
        mean = op("ReduceMean", op("Pow", x, self._operand(2.0)), axes=[-1])
        root = op("Sqrt", op("Add", mean, self._operand(float(norm.epsilon))))
        return op("Mul", op("Div", x, root), weight)

    def activate(self, x: Value, activation: Activation) -> Value:
        op = self.graph.op
        if activation == "relu":
            return op("Relu", x)
        if activation == "silu":
            return op("Mul", x, op("Sigmoid", x))
        if activation == "gelu":
            curve = op("Erf", op("Div", x, self._operand(math.sqrt(2))))
        else:
            cubic = self.add(x, self.multiply(op("Pow", x, self._operand(3.0)), 0.044715))
            curve = op("Tanh", self.multiply(cubic, math.sqrt(2 / math.pi)))
        return op("Mul", self.multiply(x, 0.5), op("Add", curve, self._operand(1.0)))

    def add(self, a: Value, b: Value | int) -> Value:
        return a if b == 0 else self.graph.op("Add", a, self._operand(b))

    def subtract(self, a: Value, b: Value) -> Value:
        return self.graph.op("Sub", a, b)

    def multiply(self, a: Value, b: Value | float) -> Value:
        return self.graph.op("Mul", a, self._operand(b))

    def clip(self, x: Value, low: int, high: int) -> Value:
        return self.graph.op("Clip", x, self._operand(low), self._operand(high))

    def differs(self, ids: Value, token: int) -> Value:
        op = self.graph.op
        return op("Cast", op("Not", op("Equal", ids, self._operand(token))), to=TensorProto.INT64)

    def running_sum(self, x: Value) -> Value:
        return self.graph.op("CumSum", x, self._operand(1))

    def length(self, x: Value, axis: int) -> Value:
        return self.graph.op("Gather", self.graph.op("Shape", x), self._operand(axis))

    def indices(self, x: Value, axis: int) -> Value:
        bounds = (self._operand(0), self.length(x, axis), self._operand(1))
        return self.unsqueeze(self.graph.op("Range", *bounds), 0)

    def unsqueeze(self, x: Value, axis: int) -> Value:
        return self.graph.op("Unsqueeze", x, self.graph.literal([axis]))

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        return self.graph.op("Transpose", x, perm=order)

    def regroup(self, x: Value, sizes: Sequence[int]) -> Value:
        return self.reshape(x, [0, 0, *sizes])

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return self.graph.op("Reshape", x, self.graph.literal(shape))

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        return self.graph.op("Concat", *parts, axis=axis)

    def with_neighbours(self, x: Value, stride: int) -> Value:
        op, literal = self.graph.op, self.graph.literal
        x = op("Pad", x, literal([0, 1, 0, 0, 1, 0]))
        taps = [
            op("Slice", x, literal([start]), literal([end]), literal([1]), literal([stride]))
            for start, end in ((0, -2), (1, -1), (2, END))
        ]
        return self.concat(taps, 2)

    def cos_sin(self, positions: Value, frequencies: Value) -> tuple[Value, Value]:
        op = self.graph.op
        angles = op("Mul", op("Cast", positions, to=TensorProto.FLOAT), frequencies)
        return op("Cos", angles), op("Sin", angles)

    def rotate(self, x: Value, cos: Value, sin: Value, heads: int, head_size: int) -> Value:
        cos, sin = self.unsqueeze(cos, 2), self.unsqueeze(sin, 2)
        first, second = self.graph.ops("Split", [self.regroup(x, (heads, head_size))], 2, axis=3)
        turned = [
            self.subtract(self.multiply(first, cos), self.multiply(second, sin)),
            self.add(self.multiply(second, cos), self.multiply(first, sin)),
        ]
        return self.regroup(self.concat(turned, 3), (heads * head_size,))

    def attend(
        self, query: Value, key: Value, value: Value, bias: Value | None, attention: Attention
    ) -> Value:
        heads, size = attention.heads, attention.head_size
        query = self.permute(self.regroup(query, (heads, size)), (0, 2, 1, 3))
        if attention.scale != 1:
            query = self.multiply(query, float(attention.scale))
        if attention.kv_heads == heads:
            mixed = self._weigh(query, key, value, bias, (0, 1, 3, 2))
        else:
            # The heads of a group get an axis of their own, over which their keys broadcast.
            query = self.reshape(
                query, [0, attention.kv_heads, heads // attention.kv_heads, -1, size]
            )
            key, value = (self.unsqueeze(part, 2) for part in (key, value))
            bias = bias and self.unsqueeze(bias, 2)
            mixed = self._weigh(query, key, value, bias, (0, 1, 2, 4, 3))
            mixed = self.reshape(mixed, [0, heads, -1, size])
        return self.regroup(self.permute(mixed, (0, 2, 1, 3)), (heads * size,))

    def alignment_scores(self, query: Value, key: Value, attention: Attention) -> Value:
        query = self.regroup(query, (attention.heads, attention.head_size))
        heads = self.graph.literal(attention.alignment_heads)
        query, key = (
            self.graph.op("Gather", x, heads, axis=1)
            for x in (self.permute(query, (0, 2, 1, 3)), key)
        )
        query = self.multiply(query, float(attention.scale))
        return self.graph.op("MatMul", query, self.permute(key, (0, 1, 3, 2)))

    def _weigh(
        self, query: Value, key: Value, value: Value, bias: Value | None, swap: Sequence[int]
    ) -> Value:
        op = self.graph.op
        scores = self.add(op("MatMul", query, self.permute(key, swap)), bias or 0)
        return op("MatMul", op("Softmax", scores, axis=-1), value)

    def _operand(self, value: Value | float) -> Value:
        if isinstance(value, Value):
            return value
        return self.graph.literal(value, np.int64 if isinstance(value, int) else np.float32)
