"""Running the standard layout's ONNX graphs, whether Tercet or Optimum wrote them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from runtime.backends.sessions import Cpu
from runtime.bundle.ports import PAST, PRESENT
from runtime.core.arrays import Array
from runtime.core.errors import GraphError, brief
from runtime.core.scores import Scores, rank

_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


class OnnxGraphs:
    device = "cpu"

    def __init__(self, files: Mapping[str, Path], threads: int, takes_many_tokens: bool) -> None:
        self.takes_many_tokens = takes_many_tokens
        cpu = Cpu(threads)
        sessions = {path: cpu.open(path, "all") for path in set(files.values())}
        self._sessions = {graph: sessions[path] for graph, path in files.items()}
        self._inputs = {
            graph: [(port.name, port) for port in session.get_inputs()]
            for graph, session in self._sessions.items()
        }
        self._outputs = {
            graph: [port.name for port in session.get_outputs()]
            for graph, session in self._sessions.items()
        }

    def run(self, graph: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
        feeds = {
            name: inputs[name] if name in inputs else _filler(port, graph, inputs)
            for name, port in self._inputs[graph]
        }
        names = self._outputs[graph]
        if graph == "decoder_with_past":  # Optimum's merged graph gives these too, but empty
            names = [
                name for name in names if not (name.startswith(PRESENT) and ".encoder." in name)
            ]
        try:
            return dict(zip(names, self._sessions[graph].run(names, feeds), strict=True))
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            shape = list(inputs["input_ids"].shape)
            raise GraphError(
                f"The {graph} graph fails on ids of shape {shape}: {brief(error)}"
            ) from error

    def take_rows(self, tensors: Mapping[str, Any], rows: Array) -> dict[str, Any]:
        return {name: tensor[rows] for name, tensor in tensors.items()}

    def scores(self, logits: Any, places: Array) -> list[Scores]:
        rows = logits.reshape(-1, logits.shape[-1])
        return rank(
            (rows if len(places) == len(rows) else rows[places]).astype(np.float32, copy=False)
        )

    def to_device(self, array: Array) -> Any:
        return array

    def to_host(self, tensor: Any) -> Array:
        return np.asarray(tensor)


def _filler(port: Any, graph: str, inputs: Mapping[str, Any]) -> Array:
    """An input that only Optimum's graphs have, since one of them may serve for both steps."""
    if port.name == "use_cache_branch":
        return np.array([graph == "decoder_with_past"])
    if port.name == "cache_position":
        past = inputs.get(f"{PAST}.0.decoder.key")
        return np.arange(inputs["input_ids"].shape[1]) + (0 if past is None else past.shape[2])
    _, heads, _, head_size = port.shape
    return np.zeros((len(inputs["input_ids"]), heads, 0, head_size), _DTYPES[port.type])
