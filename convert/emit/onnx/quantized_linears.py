"""Storing quantized linear layers, once for all graphs, and rotating their inputs."""

from collections.abc import Sequence

from onnx_ir import Value

from convert.emit.onnx.ops import OnnxOps
from convert.emit.onnx.quantized_matmul import StoredBlocks, StoredInt8
from convert.emit.onnx.weight_file import WeightFile
from convert.network.architecture import Linear, join
from convert.network.blocks import Blocks, stack
from convert.quantize.rounding import Rounding
from convert.quantize.transforms import HADAMARD

Stored = StoredBlocks | StoredInt8
Parts = list[tuple[Sequence[Linear], Stored]]  # each matmul, with the layers that it computes


def store_rounded(file: WeightFile, layers: Sequence[Linear], rounding: Rounding) -> Parts:
    joined = join(layers)
    rounded = rounding.quantize(joined.weight.load())
    if isinstance(rounded, Blocks):
        return [(layers, StoredBlocks.write(file, joined.name, rounded))]
    return [(layers, StoredInt8.write(file, joined.name, rounded))]


def store_as_they_are(file: WeightFile, layers: Sequence[Linear]) -> Parts:
    """A GPTQ or AWQ checkpoint's layers as one matmul, or one each if their act-orders differ."""
    blocks = [layer.weight.blocks() for layer in layers if layer.weight.blocks]
    if all(own.reads_like(blocks[0]) for own in blocks):
        return [(layers, StoredBlocks.write(file, join(layers).name, stack(blocks)))]
    pairs = zip(layers, blocks, strict=True)
    return [([layer], StoredBlocks.write(file, layer.name, own)) for layer, own in pairs]


def rotate(ops: OnnxOps, x: Value, rank: int, width: int) -> Value:
    """The Hadamard rotation of `InputTransform`, along the last axis."""
    kept, size = [0] * (rank - 1), len(HADAMARD)
    matrix = ops.graph.weight("rotation", lambda: HADAMARD)
    rotated = ops.graph.op("MatMul", ops.reshape(x, [*kept, width // size, size]), matrix)
    return ops.reshape(rotated, [*kept, width])
