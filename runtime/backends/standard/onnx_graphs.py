"""Running the standard layout's ONNX graphs, whether Tercet or Optimum wrote them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from runtime.backends.device import INPUT_TYPES, Cpu, shrink_arena
from runtime.bundle.manifest import CacheShape
from runtime.bundle.ports import PAST, PRESENT
from runtime.core.arrays import Array
from runtime.core.errors import GraphError, brief
from runtime.core.scores import Scores, rank

_USUAL_SIZE = 32  # in place of a number of heads, or a head size, that a graph leaves open


class OnnxGraphs:
    device = "cpu"

    def __init__(self, files: Mapping[str, Path], cpu: Cpu, takes_many_tokens: bool) -> None:
        self.takes_many_tokens = takes_many_tokens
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
            shape = list(next(iter(feeds.values())).shape)
            raise GraphError(
                f"The {graph} graph fails on an input of shape {shape}: {brief(error)}"
            ) from error

    def take_rows(self, tensors: Mapping[str, Any], rows: Array) -> dict[str, Any]:
        return {name: tensor[rows] for name, tensor in tensors.items()}

    def scores(self, logits: Any, places: Array) -> list[Scores]:
        rows = logits.reshape(-1, logits.shape[-1])
        return rank(
            (rows if len(places) == len(rows) else rows[places]).astype(np.float32, copy=False)
        )

    def trim(self) -> None:
        for session in set(self._sessions.values()):
            shrink_arena(session)

    def cache_shape(self, is_cross: bool) -> CacheShape | None:
        """From the inputs of decoder-with-past, for graphs whose manifest does not say."""
        shapes = [
            port.shape
            for name, port in self._inputs["decoder_with_past"]
            if name.startswith(PAST) and name.endswith(".key") and (".encoder." in name) == is_cross
        ]
        if not shapes:
            return None
        _, heads, _, head_size = shapes[0]
        heads, head_size = (x if isinstance(x, int) else _USUAL_SIZE for x in (heads, head_size))
        return CacheShape(len(shapes), heads, head_size)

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
    return np.zeros((len(inputs["input_ids"]), heads, 0, head_size), INPUT_TYPES[port.type])
