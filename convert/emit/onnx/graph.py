"""An ONNX graph under construction, in onnx-ir."""

from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx_ir import Value
from onnx_ir.passes.common import RemoveUnusedNodesPass, RemoveUnusedOpsetsPass

from convert.emit.onnx.sinking import sink_into_branches
from convert.emit.onnx.weight_file import WeightFile
from runtime.version import __version__

Axes = Sequence[int | str]
Branch = Callable[[], Sequence[Value]]

MICROSOFT = "com.microsoft"


class Graph:
    def __init__(self, weights: WeightFile, opset: int) -> None:
        self.weights = weights
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": opset, MICROSOFT: 1})
        self._scope = self._graph  # where new nodes go: the graph, or a branch of an If
        self._numbers = count()  # names must be unique across branches too

    def input(self, name: str, dtype: type, axes: Axes, default: Any = None) -> Value:
        value = ir.val(name, ir.DataType.from_numpy(np.dtype(dtype)), axes)
        self._graph.inputs.append(value)
        if default is not None:
            value.const_value = ir.tensor(np.array(default, dtype), name=name)
            self._graph.register_initializer(value)
        return value

    def output(self, name: str, value: Value, dtype: type, axes: Axes) -> None:
        # Renaming, unlike an Identity node, lets the operator write straight to a bound buffer.
        value.name, value.shape = name, ir.Shape(axes)
        value.dtype = ir.DataType.from_numpy(np.dtype(dtype))
        self._graph.outputs.append(value)

    def op(self, kind: str, *inputs: Value | None, domain: str = "", **attributes: Any) -> Value:
        return self.ops(kind, inputs, 1, domain=domain, **attributes)[0]

    def ops(
        self,
        kind: str,
        inputs: Sequence[Value | None],
        outputs: int,
        domain: str = "",
        **attributes: Any,
    ) -> list[Value]:
        name = f"{kind}_{next(self._numbers)}"
        values = [ir.val(f"{name}.{index}") for index in range(outputs)]
        self._scope.append(
            ir.node(kind, inputs, attributes, domain=domain, outputs=values, name=name)
        )
        return values

    def either(self, condition: Value, then: Branch, otherwise: Branch) -> list[Value]:
        """The values of one of two branches. The other's nodes do not run."""
        branches = {"then_branch": self._branch(then), "else_branch": self._branch(otherwise)}
        return self.ops("If", [condition], len(branches["then_branch"].outputs), "", **branches)

    def literal(self, value: Any, dtype: type = np.int64) -> Value:
        """A small constant, kept in the graph itself."""
        array: np.ndarray = np.array(value, dtype)
        name = f"{array.dtype}:{array.tolist() if array.size else array.shape}"
        return self._initializer(ir.tensor(array, name=name))

    def weight(self, key: str, load: Callable[[], torch.Tensor], alias: str = "") -> Value:
        """A tensor that is written to the weight file unless it is there."""
        return self.stored(self.weights.ensure(key, load), alias)

    def stored(self, key: str, alias: str = "") -> Value:
        """A tensor in the weight file. Under an alias, the same bytes are loaded separately."""
        return self._initializer(self.weights.tensor(key, key + alias))

    def save(self, path: Path) -> None:
        self._graph.name = path.stem
        opset = onnx.helper.make_opsetid("", self._graph.opset_imports[""])
        model = ir.Model(
            self._graph,
            ir_version=onnx.helper.find_min_ir_version_for([opset]),
            producer_name="tercet",
            producer_version=__version__,
        )
        ir.passes.Sequential(RemoveUnusedNodesPass(), RemoveUnusedOpsetsPass())(model)
        sink_into_branches(self._graph)
        ir.save(model, path)

    def _initializer(self, tensor: ir.TensorProtocol) -> Value:
        name = str(tensor.name)
        if name not in self._graph.initializers:
            self._graph.register_initializer(ir.val(name, const_value=tensor))
        return self._graph.initializers[name]

    def _branch(self, build: Branch) -> ir.Graph:
        outer = self._scope
        self._scope = branch = ir.Graph([], [], nodes=[], name=f"branch_{next(self._numbers)}")
        for value in build():
            branch.outputs.append(value if value.graph is branch else self.op("Identity", value))
        self._scope = outer
        return branch


def inputs_to(kind: str, value: Value) -> list[Value]:
    """Those of the node that made `value`, if it is of this kind; otherwise none."""
    node = value.producer()
    return [x for x in node.inputs if x is not None] if node and node.op_type == kind else []
