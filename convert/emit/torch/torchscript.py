"""The standard layout as one TorchScript module."""

import inspect
import re
import shutil
import warnings
import zipfile
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from convert.emit.emitted import Emitted
from convert.emit.onnx.standard_layout import port_type, ports_of
from convert.network.architecture import Architecture, Linear, Weight, join
from convert.network.standard import StandardGraphs
from convert.network.torch_ops import TorchOps, count_along
from convert.quantize.plan import FLOAT_TYPES, Plan
from runtime.backends.standard.torchscript import JIT_DEPRECATION, MODULE_FILE, require_jit
from runtime.bundle.manifest import Embeddings, Precision


def _matmul(x: Tensor, weight: Tensor) -> Tensor:
    """`linear`, which for a few rows on the CPU is two or three times as fast in these forms."""
    rows = x.flatten(0, 1)
    if x.is_cuda or rows.size(0) > 16:
        return functional.linear(x, weight)
    if rows.size(0) == 1 and weight.size(0) % 8 == 0:  # a single matmul would use a single core
        parts = weight.view(8, -1, weight.size(1)).transpose(1, 2)
        return torch.bmm(x.expand(8, 1, -1), parts).view(1, 1, -1)
    return torch.mm(weight, rows.t()).t().contiguous().view(x.size(0), x.size(1), -1)


class _ModuleOps(TorchOps):
    """Weights become buffers of a module as they are first used, so run a graph before tracing it.

    Only weights and matmuls take a low precision; all else stays in fp32.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        plan: Plan,
        tables: list[Weight],
        on_load: Callable[[int], object],
    ) -> None:
        self._module = module
        self._plan = plan
        self._tables = tables
        self._on_load = on_load
        # Scripted, since a trace would record the device that it ran on.
        self._count_along = torch.jit.script(count_along)
        self._matmul = torch.jit.script(_matmul)  # and one branch

    def constant(self, weight: Weight, precision: Precision = "fp32") -> Tensor:
        name = _buffer_name(weight)
        if not hasattr(self._module, name):
            # A copy, since saving a view would store all of its base.
            tensor = weight.load().to(FLOAT_TYPES[precision]).contiguous().clone()
            self._module.register_buffer(name, tensor)
            self._on_load(tensor.nbytes)
        return self._module.get_buffer(name)

    def embed(self, table: Weight, ids: Tensor) -> Tensor:
        precision = self._plan.of_table(table) if table in self._tables else "fp32"
        return _cast(self.constant(table, precision)[ids], torch.float32)

    def linears(self, x: Tensor, layers: Sequence[Linear]) -> list[Tensor]:
        outputs: list[Tensor] = []
        for precision, group in groupby(layers, lambda layer: self._plan.of(layer.weight)):
            alike = list(group)
            joined = join(alike)
            weight = self.constant(joined.weight, precision)
            bias = self.constant(joined.bias) if joined.bias else None
            if weight.dtype == torch.float32:
                y = self._matmul(x, weight)
            else:
                y = _cast(functional.linear(_cast(x, weight.dtype), weight), torch.float32)
            y = y if bias is None else y + bias
            outputs += [y] if len(alike) == 1 else y.split([x.weight.shape[0] for x in alike], -1)
        return outputs

    def indices(self, x: Tensor, axis: int) -> Tensor:
        counted: Tensor = self._count_along(x, axis)
        return counted


def write_torchscript(
    architecture: Architecture,
    plan: Plan,
    folder: Path,
    on_write: Callable[[int], object],
) -> Emitted:
    require_jit()
    ports = ports_of(architecture)
    names = {graph: inputs for graph, (inputs, _) in ports.items()}
    names["forward"] = ["input_ids", "attention_mask"]
    if architecture.encoder is not None:
        names["forward"] = [*names["encoder"], "decoder_input_ids"]
    examples = {
        graph: tuple(_example(architecture, graph, port) for port in inputs)
        for graph, inputs in names.items()
    }

    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("ignore", message=JIT_DEPRECATION)
        warnings.simplefilter("error", torch.jit.TracerWarning)  # one would mean a baked-in value
        module_class = type("Tercet", (torch.nn.Module,), {})
        module = module_class().eval()
        graphs = StandardGraphs(
            _ModuleOps(module, plan, architecture.tables, on_write), architecture
        )
        for graph, inputs in examples.items():
            setattr(module_class, graph, _method(getattr(graphs, graph), names[graph]))
            getattr(module, graph)(*inputs)
        traced = torch.jit.trace_module(module, examples, check_trace=False)
        _save(traced, folder / MODULE_FILE)
    table = architecture.decoder.table
    embeddings = Embeddings(file=MODULE_FILE, name=_buffer_name(table), width=table.shape[1])
    return Emitted({"any": dict.fromkeys(ports, MODULE_FILE)}, embeddings)


def _save(module: Any, path: Path) -> None:
    """Without the debug records, which hold the paths of this machine's Python files."""
    whole = path.with_suffix(".debug")
    module.save(str(whole))
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as target:
        for name in (name for name in source.namelist() if not name.endswith(".debug_pkl")):
            with source.open(name) as data, target.open(name, "w", force_zip64=True) as copy:
                shutil.copyfileobj(data, copy, 1 << 20)
    whole.unlink()


def _method(graph: Callable[..., list[Tensor]], inputs: list[str]) -> Callable[..., Any]:
    """A method that returns a flat tuple, and whose arguments the saved module knows by name."""

    def method(_: torch.nn.Module, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(graph(*tensors))

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name.replace(".", "_"), kind) for name in ["self", *inputs]]
    method.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return method


def _example(architecture: Architecture, graph: str, port: str) -> Tensor:
    dtype, axes = port_type(architecture, graph, port)
    shape = [axis if isinstance(axis, int) else 4 if "+" in axis else 2 for axis in axes]
    return torch.from_numpy(np.ones(shape, dtype))


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def _buffer_name(weight: Weight) -> str:
    return re.sub(r"\W", "_", weight.name)
