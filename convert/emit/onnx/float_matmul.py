"""The fast layout's table lookups, and its matmuls in fp32 and fp16."""

from onnx import TensorProto
from onnx_ir import Value

from convert.emit.onnx.graph import Graph
from convert.network.architecture import Weight
from convert.quantize.plan import FLOAT_TYPES
from runtime.bundle.manifest import Precision


def table_key(table: Weight, precision: Precision) -> str:
    return table.name if precision == "fp32" else f"{table.name}.fp16"


def stored_table(graph: Graph, table: Weight, precision: Precision, alias: str = "") -> Value:
    dtype = FLOAT_TYPES[precision]
    return graph.weight(table_key(table, precision), lambda: table.load().to(dtype), alias)


def look_up(graph: Graph, table: Weight, precision: Precision, ids: Value) -> Value:
    rows = graph.op("Gather", stored_table(graph, table, precision), ids)
    return rows if precision == "fp32" else graph.op("Cast", rows, to=TensorProto.FLOAT)


def unpacked_head(graph: Graph, x: Value, table: Weight) -> Value:
    """By the table that lookups use. Only a matmul's second input is packed, which is a copy."""
    return graph.op("Transpose", graph.op("Gemm", stored_table(graph, table, "fp32"), x, transB=1))


def float_matmul(
    graph: Graph, x: Value, weight: Weight, precision: Precision, *, is_table: bool, has_fp16: bool
) -> Value:
    """Where a provider has no fast fp16 matmul, the weight is widened as the graph loads."""
    if is_table:
        # Under its own name, ONNX Runtime packs the table for the matmul, and lookups keep theirs.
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
