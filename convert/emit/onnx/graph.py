"""An ONNX graph under construction. Values are known by their names."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper

from convert.emit.onnx.weight_file import WeightFile
from runtime.version import __version__

Axes = Sequence[int | str]
Branch = Callable[[], Sequence[str]]

MICROSOFT = "com.microsoft"


class Graph:
    def __init__(self, weights: WeightFile, opset: int) -> None:
        self.weights = weights
        self._opset = opset
        self._nodes: list[onnx.NodeProto] = []
        self._makers: dict[str, onnx.NodeProto] = {}
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._initializers: dict[str, onnx.TensorProto] = {}
        self._renamed: dict[str, str] = {}

    def input(self, name: str, dtype: type, axes: Axes, default: Any = None) -> str:
        self._inputs.append(_describe(name, dtype, axes))
        if default is not None:
            self._initializers[name] = onnx.numpy_helper.from_array(np.array(default, dtype), name)
        return name

    def output(self, name: str, value: str, dtype: type, axes: Axes) -> None:
        # Renaming, unlike an Identity node, lets the operator write straight to a bound buffer.
        self._renamed[value] = name
        self._outputs.append(_describe(name, dtype, axes))

    def op(self, kind: str, *inputs: str, domain: str = "", **attributes: Any) -> str:
        return self.ops(kind, inputs, 1, domain=domain, **attributes)[0]

    def ops(
        self, kind: str, inputs: Sequence[str], count: int, domain: str = "", **attributes: Any
    ) -> list[str]:
        """A node with `count` outputs. An input of "" is left out."""
        name = f"{kind}_{len(self._makers)}"
        outputs = [f"{name}.{index}" for index in range(count)]
        self._nodes.append(
            helper.make_node(kind, inputs, outputs, name, None, domain, **attributes)
        )
        self._makers |= dict.fromkeys(outputs, self._nodes[-1])
        return outputs

    def either(self, condition: str, then: Branch, otherwise: Branch) -> list[str]:
        """The values of one of two branches. The other's nodes do not run."""
        branches = {"then_branch": self._branch(then), "else_branch": self._branch(otherwise)}
        return self.ops("If", [condition], len(branches["then_branch"].output), "", **branches)

    def inputs_to(self, kind: str, value: str) -> Sequence[str]:
        """Those of the node that made `value`, if it is of this kind; otherwise none."""
        maker = self._makers.get(value)
        return list(maker.input) if maker is not None and maker.op_type == kind else []

    def literal(self, value: Any, dtype: type = np.int64) -> str:
        """A small constant, kept in the graph itself."""
        array: np.ndarray = np.array(value, dtype)
        name = f"{array.dtype}:{array.tolist() if array.size else array.shape}"
        self._initializers.setdefault(name, onnx.numpy_helper.from_array(array, name))
        return name

    def weight(self, key: str, load: Callable[[], torch.Tensor], alias: str = "") -> str:
        """A tensor that is written to the weight file unless it is there."""
        return self.stored(self.weights.ensure(key, load), alias)

    def stored(self, key: str, alias: str = "") -> str:
        """A tensor in the weight file. Under an alias, the same bytes are mapped separately."""
        self._initializers[key + alias] = self.weights.initializer(key, key + alias)
        return key + alias

    def save(self, path: Path) -> None:
        for node in self._nodes:
            for names in (node.input, node.output):
                names[:] = [self._renamed.get(name, name) for name in names]
        nodes = _live(self._nodes, [output.name for output in self._outputs])
        used = {name for node in nodes for name in _reads(node)}
        initializers = [tensor for name, tensor in self._initializers.items() if name in used]
        graph = helper.make_graph(nodes, path.stem, self._inputs, self._outputs, initializers)
        opsets = [helper.make_opsetid("", self._opset)]
        model = helper.make_model(
            graph,
            ir_version=helper.find_min_ir_version_for(opsets),
            opset_imports=opsets
            + [helper.make_opsetid(MICROSOFT, 1)] * any(x.domain for x in self._makers.values()),
            producer_name="tercet",
            producer_version=__version__,
        )
        path.write_bytes(model.SerializeToString())

    def _branch(self, build: Branch) -> onnx.GraphProto:
        outer, self._nodes = self._nodes, []
        values = list(build())
        made = {name for node in self._nodes for name in node.output}
        values = [name if name in made else self.op("Identity", name) for name in values]
        nodes, self._nodes = _live(self._nodes, values), outer
        outputs = [helper.make_empty_tensor_value_info(name) for name in values]
        return helper.make_graph(nodes, values[0], [], outputs)


def _live(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[onnx.NodeProto]:
    """Those that some output depends on."""
    needed, live = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(_reads(node))
            live.append(node)
    return live[::-1]


def _reads(node: onnx.NodeProto) -> list[str]:
    inner = (inner for attribute in node.attribute for inner in attribute.g.node)
    return [*node.input, *(name for other in inner for name in _reads(other))]


def _describe(name: str, dtype: type, axes: Axes) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, list(axes))
