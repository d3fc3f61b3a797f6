"""The standard layout as ONNX files."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from convert.emit.emitted import Emitted
from convert.emit.onnx.graph import Axes, Graph
from convert.emit.onnx.ops import STANDARD_OPSET, OnnxOps
from convert.emit.onnx.weight_file import WEIGHTS_FILE, WeightFile
from convert.network.architecture import Architecture
from convert.network.standard import StandardGraphs
from runtime.bundle.ports import ALIGNMENT, PAST, PRESENT, Ports, standard_files, standard_ports
from runtime.core.request import FEATURES

_SOURCE, _NEW = "encoder_sequence_length", "decoder_sequence_length"
_PAST = "past_decoder_sequence_length"


def write_standard(
    architecture: Architecture, folder: Path, on_write: Callable[[int], object]
) -> Emitted:
    files, tables = standard_files(architecture.encoder is not None), architecture.tables
    with WeightFile(folder / WEIGHTS_FILE, on_write) as weights:
        for name, ports in ports_of(architecture).items():
            graph = Graph(weights, STANDARD_OPSET)
            inputs = [
                graph.input(port, *port_type(architecture, name, port)) for port in ports.inputs
            ]
            outputs = getattr(StandardGraphs(OnnxOps(graph, tables), architecture), name)(*inputs)
            for port, value in zip(ports.outputs, outputs, strict=True):
                graph.output(port, value, *port_type(architecture, name, port))
            graph.save(folder / files[name])
    return Emitted({"cpu": files}, weights.embeddings(architecture.decoder.table.name))


def ports_of(architecture: Architecture) -> dict[str, Ports]:
    has_encoder, is_speech = architecture.encoder is not None, architecture.front_end is not None
    return standard_ports(len(architecture.decoder.layers), has_encoder, is_speech)


def port_type(architecture: Architecture, graph: str, port: str) -> tuple[type, Axes]:
    if port == FEATURES and (front_end := architecture.front_end):
        return np.float32, ["batch_size", front_end.mel_bands, front_end.frames]
    if port == ALIGNMENT:
        heads = sum(len(x.alignment_heads) for x in architecture.cross_attentions)
        return np.float32, ["batch_size", heads, _NEW, _SOURCE]
    axes = dynamic_axes(graph, port)
    if len(axes) == 4:
        layer = architecture.decoder.layers[0]
        attention = layer.cross_attention if ".encoder." in port else layer.self_attention
        assert attention is not None
        return np.float32, [axes[0], attention.kv_heads, axes[2], attention.head_size]
    if len(axes) == 3:
        size = architecture.head.weight.shape[0 if port == "logits" else 1]
        return np.float32, [*axes[:2], size]
    return np.int64, axes


def dynamic_axes(graph: str, port: str) -> list[str]:
    """The name of each axis, as Optimum gives it; "" where the size is fixed."""
    total = f"{_PAST} + {_NEW}" if graph == "decoder_with_past" else _NEW
    if port.startswith((PAST, PRESENT)):
        length = _SOURCE if ".encoder." in port else _PAST if port.startswith(PAST) else total
        return ["batch_size", "", length, ""]
    if graph == "encoder" or port.startswith("encoder_"):
        length = _SOURCE
    else:
        length = total if port == "attention_mask" else _NEW
    return ["batch_size", length] + [""] * (port == "logits" or "hidden_state" in port)
