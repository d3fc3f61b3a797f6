"""The fast layout's matmuls with int8 and int4 weights, which all graphs share in one file."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto
from onnx_ir import Value
from torch import Tensor

from convert.emit.onnx.graph import MICROSOFT, Graph, inputs_to
from convert.emit.onnx.weight_file import WeightFile
from convert.network.blocks import BLOCK_SIZES, Blocks, block_size
from convert.quantize.int8 import Int8Weights

MIDDLE = 128  # the unsigned byte that stands for zero

_INT8_ARITHMETIC = 4  # MatMulNBits then rounds its input by block, so rows stay independent


class StoredBlocks(NamedTuple):
    keys: list[str]  # of the codes, the scales and any zero points
    order: str | None
    attributes: dict[str, int]

    @classmethod
    def write(cls, file: WeightFile, name: str, blocks: Blocks) -> "StoredBlocks":
        parts = {"codes": blocks.packed(blocks.codes), "scales": blocks.scales}
        if not blocks.is_symmetric:
            parts["zeros"] = blocks.packed(blocks.zeros)
        keys = [file.put(f"{name}.int{blocks.bits}.{part}", data) for part, data in parts.items()]
        outputs, _, size = blocks.codes.shape
        columns = blocks.inputs if blocks.order is None else len(blocks.order)
        order = None if blocks.order is None else file.put(f"{name}.order", blocks.order)
        return cls(
            keys, order, {"K": columns, "N": outputs, "bits": blocks.bits, "block_size": size}
        )

    def matmul(self, graph: Graph, x: Value) -> Value:
        if self.order is not None:  # the operator's own g_idx would force its slow path
            x = graph.op("Gather", x, graph.stored(self.order), axis=-1)
        return _matmul_nbits(graph, x, *map(graph.stored, self.keys), **self.attributes)


class ByRow(NamedTuple):
    """Values that are still to be multiplied by a factor for each row, which is never negative."""

    values: Value
    factors: Value


class StoredInt8(NamedTuple):
    name: str
    codes: str  # [inputs, outputs]
    scales: Tensor
    inputs: int
    outputs: int

    @classmethod
    def write(cls, file: WeightFile, name: str, weights: Int8Weights) -> "StoredInt8":
        codes = file.put(f"{name}.int8.codes", weights.codes.T)
        outputs, inputs = weights.codes.shape
        return cls(name, codes, weights.scales, inputs, outputs)

    def stored_scales(self, graph: Graph) -> Value:
        return graph.weight(f"{self.name}.int8.scales", lambda: self.scales)

    def integer_matmul(self, graph: Graph, x: Value, *, is_large: bool) -> tuple[Value, ByRow]:
        """Each row of `x` is rounded with a scale of its own, so no row depends on another.

        Gives the result twice: finished, and with its rows not yet scaled. A graph must use one.
        """
        op, last_axis = graph.op, graph.literal([-1])
        if unrectified := inputs_to("Relu", x):
            # A ReLU's output has no sign, and rounding its input to unsigned bytes applies it.
            x, levels, zero = unrectified[0], 255, 0
            peaks = op("Relu", op("ReduceMax", x, last_axis))
        else:
            peaks, levels, zero = op("ReduceMax", op("Abs", x), last_axis), 127, MIDDLE
        # A row of zeros divides by zero, but whatever bytes that gives are multiplied by zero.
        rounding = graph.literal(1 / levels, np.float32), graph.literal(zero, np.uint8)
        factors = op("QuantizeLinear", op("Div", x, peaks), *rounding), graph.stored(self.codes)
        scales = graph.weight(f"{self.name}.by_{levels}.scales", lambda: self.scales / levels)
        one = graph.literal(1, np.float32)

        def times(rows: Value, columns: Value) -> Value:
            return op(
                "MatMulIntegerToFloat", *factors, rows, columns, rounding[1], domain=MICROSOFT
            )

        def matmul(rows: Value) -> Value:
            # The operator copies its scales one by one, so for a small result a Mul is quicker.
            return times(rows, scales) if is_large else op("Mul", times(rows, one), scales)

        return matmul(peaks), ByRow(matmul(one), peaks)

    def dynamic_matmul(self, graph: Graph, x: Value) -> Value:
        """For the draft model: one operator, which rounds all rows with one scale."""
        inputs = x, graph.stored(self.codes), graph.literal(1, np.float32)
        y = graph.op("DynamicQuantizeMatMul", *inputs, domain=MICROSOFT)
        return graph.op("Mul", y, self.stored_scales(graph))

    def matmul_as_blocks(self, graph: Graph, x: Value) -> Value:
        """For CUDA, which has no u8 x s8 matmul. Loading the graph rearranges the weights."""
        op, size = graph.op, block_size(self.inputs, BLOCK_SIZES[0])
        blocks = -(-self.inputs // size)
        codes = op("Cast", graph.stored(self.codes), to=TensorProto.UINT8)
        codes = op("Pad", op("Transpose", codes), graph.literal([0, 0, 0, -self.inputs % size]))
        codes = op("BitwiseXor", codes, graph.literal(MIDDLE, np.uint8))
        scales = op("Unsqueeze", self.stored_scales(graph), graph.literal([1]))
        return _matmul_nbits(
            graph,
            x,
            op("Reshape", codes, graph.literal([self.outputs, blocks, size])),
            op("Expand", scales, graph.literal([self.outputs, blocks])),
            K=self.inputs,
            N=self.outputs,
            bits=8,
            block_size=size,
        )


def _matmul_nbits(graph: Graph, *inputs: Value, **sizes: int) -> Value:
    return graph.op(
        "MatMulNBits", *inputs, domain=MICROSOFT, accuracy_level=_INT8_ARITHMETIC, **sizes
    )
