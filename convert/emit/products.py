"""The fast layout's matrix products and table lookups, in each precision."""

from typing import NamedTuple

from onnx import TensorProto

from convert.emit.graph import MICROSOFT, Graph
from convert.emit.weight_file import WeightFile
from convert.network.architecture import Weight
from convert.precision.blocks import Blocks
from convert.precision.plan import FLOAT_TYPES
from runtime.bundle import Precision

_INT8_ARITHMETIC = 4  # MatMulNBits then rounds its input by block, so rows stay independent


def table_key(table: Weight, precision: Precision) -> str:
    return table.name if precision == "fp32" else f"{table.name}.fp16"


def stored_table(graph: Graph, table: Weight, precision: Precision, alias: str = "") -> str:
    dtype = FLOAT_TYPES[precision]
    return graph.weight(table_key(table, precision), lambda: table.load().to(dtype), alias)


def look_up(graph: Graph, table: Weight, precision: Precision, ids: str) -> str:
    rows = graph.op("Gather", stored_table(graph, table, precision), ids)
    return rows if precision == "fp32" else graph.op("Cast", rows, to=TensorProto.FLOAT)


def float_product(
    graph: Graph, x: str, weight: Weight, precision: Precision, *, is_table: bool, has_fp16: bool
) -> str:
    """Where a provider has no fast fp16 product, the weight is widened as the graph loads."""
    if is_table:
        # Packing reads the whole table. With a mapping of its own, that is let go afterwards.
        matrix = stored_table(graph, weight, precision, alias=".head")
    elif precision == "fp32":
        matrix = graph.weight(f"{weight.name}.T", lambda: weight.load().T)
    else:
        matrix = graph.weight(f"{weight.name}.T.fp16", lambda: weight.load().half().T)
    narrow = precision == "fp16" and has_fp16
    if narrow:
        x = graph.op("Cast", x, to=TensorProto.FLOAT16)
    elif precision == "fp16":
        matrix = graph.op("Cast", matrix, to=TensorProto.FLOAT)
    y = graph.op("Gemm", x, matrix, transB=1) if is_table else graph.op("MatMul", x, matrix)
    return graph.op("Cast", y, to=TensorProto.FLOAT) if narrow else y


class StoredBlocks(NamedTuple):
    """Quantized weights that are in the file, for any graph to use."""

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

    def product(self, graph: Graph, x: str) -> str:
        if self.order is not None:  # the operator's own g_idx would force its slow path
            x = graph.op("Gather", x, graph.stored(self.order), axis=-1)
        return graph.op(
            "MatMulNBits",
            x,
            *map(graph.stored, self.keys),
            domain=MICROSOFT,
            accuracy_level=_INT8_ARITHMETIC,
            **self.attributes,
        )
