"""The standard layout for a seq2seq model with no description, from transformers' own modules."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnx_ir
import torch
import transformers
import xxhash
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import DimConstraints
from transformers.exporters import OnnxConfig, OnnxExporter
from transformers.exporters.utils import patch_attribute

from convert.checkpoint.source import Checkpoint
from convert.emit.emitted import Emitted
from convert.emit.onnx.standard_layout import dynamic_axes
from convert.emit.onnx.weight_file import WEIGHTS_FILE, WeightFile
from convert.errors import UnsupportedError
from runtime.bundle.manifest import Network
from runtime.bundle.ports import PAST, Ports, standard_files, standard_ports
from runtime.core.errors import brief

_OPSET = 18  # the lowest that torch's exporter writes
_INLINE_BYTES = 1024  # shape inference must see small constants, so they stay in the graph
# Unlike each other and above 1, so that none is taken as fixed. The source spans several blocks
# of a local attention, and is a multiple of none.
_BATCH, _SOURCE, _TARGET = 2, 307, 3


class _Graph(torch.nn.Module):
    """One of the three graphs, with flat tensors in and out."""

    def __init__(self, model: Any, name: str, width: int = 0) -> None:
        super().__init__()
        self.model = model
        self._name = name
        self._width = width

    def forward(self, **inputs: Tensor) -> tuple[Tensor, ...]:
        if self._name == "encoder":
            return (self.model.get_encoder()(**inputs)[0],)
        mask = inputs["encoder_attention_mask"]
        past = [tensor for name, tensor in inputs.items() if name.startswith(PAST)]
        own, cross = (
            transformers.DynamicCache(
                list(zip(past[at::4], past[at + 1 :: 4], strict=True)) or None
            )
            for at in (0, 2)
        )
        # With its keys and values cached, only the shape of the encoder's output is read.
        encoded = inputs.get("encoder_hidden_states")
        if encoded is None:
            encoded = torch.zeros(*mask.shape, self._width)
        logits = self.model(
            attention_mask=mask,
            decoder_input_ids=inputs["input_ids"],
            encoder_outputs=self.model.encoder_output_class(last_hidden_state=encoded),
            cache=transformers.EncoderDecoderCache(own, cross),
            use_cache=True,
        ).logits
        if not own.layers or len(own.layers) != len(cross.layers):
            raise ValueError("it keeps no separate self-attention and cross-attention caches")
        layers = zip(own.layers, *[cross.layers] * (not past), strict=True)
        cached_tensors = [
            cached for pair in layers for layer in pair for cached in (layer.keys, layer.values)
        ]
        return (logits, *cached_tensors)


def write_traced(
    checkpoint: Checkpoint, folder: Path, count: Callable[[int], object]
) -> tuple[Emitted, Network]:
    sides = (checkpoint.config, getattr(checkpoint.config, "encoder", None))
    if any(getattr(side, "attention_type", None) == "block_sparse" for side in sides):
        # A trace on a short input would take full attention for all lengths, and parity with it.
        raise UnsupportedError(
            "BigBird chooses between block_sparse and full attention by the input's length, which "
            'a trace cannot follow. To use full attention always, set "attention_type" to '
            '"original_full" in config.json.'
        )
    model, files = checkpoint.eager_model().eval(), standard_files(has_encoder=True)
    with _explained(checkpoint.model_type, "running it with a cache"), torch.no_grad():
        examples, ports, width = _examples(model)
    with WeightFile(folder / WEIGHTS_FILE, count) as weights:
        for name, inputs in examples.items():
            with _explained(checkpoint.model_type, f"exporting its {name} graph"):
                exported = _export(_Graph(model, name, width).eval(), name, inputs)
            _save(exported, name, ports[name], weights, folder / files[name])
    return Emitted({"cpu": files}, None), _network(model)


def _examples(model: Any) -> tuple[dict[str, dict[str, Tensor]], dict[str, Ports], int]:
    """Inputs for each graph, made by running the one before."""
    ids = torch.full((_BATCH, min(_SOURCE, (_network(model).source_positions or 1 << 30) - 1)), 5)
    mask = torch.ones_like(ids)
    mask[1, -2:] = 0
    examples = {"encoder": {"input_ids": ids, "attention_mask": mask}}
    output = model.get_encoder()(**examples["encoder"])
    model.encoder_output_class, encoded = type(output), output[0]
    if not torch.is_tensor(encoded) or encoded.shape[:2] != ids.shape:
        raise ValueError("its encoder does not give one state for each input token")
    start = [torch.full((_BATCH, _TARGET), 5), encoded, mask]
    first = dict(zip(standard_ports(0, True)["decoder_init"].inputs, start, strict=True))
    _, *cache = _Graph(model, "decoder_init")(**first)
    ports = standard_ports(len(cache) // 4, has_encoder=True)
    step = [torch.full((_BATCH, 1), 5), mask, *(cached.contiguous() for cached in cache)]
    examples["decoder_init"] = first
    examples["decoder_with_past"] = dict(zip(ports["decoder_with_past"].inputs, step, strict=True))
    return examples, ports, encoded.shape[2]


def _export(graph: _Graph, name: str, inputs: dict[str, Tensor]) -> onnx_ir.Model:
    arguments = {port.replace(".", "_"): tensor for port, tensor in inputs.items()}
    shapes = {
        port.replace(".", "_"): {
            axis: torch.export.Dim.DYNAMIC
            for axis, label in enumerate(dynamic_axes(name, port))
            if label and tensor.shape[axis] > 1
        }
        for port, tensor in inputs.items()
    }
    config = OnnxConfig(dynamic_shapes=shapes, opset_version=_OPSET)
    with (
        patch_attribute(torch.nn.functional, "one_hot", lambda _: _one_hot),
        # It only words advice on shapes, and in torch 2.15 it fails on LongT5's blocks.
        patch_attribute(DimConstraints, "solve", lambda _: lambda _: None),
    ):
        exported: onnx_ir.Model = OnnxExporter().export_program(graph, arguments, config)[0]
    return exported


def _one_hot(ids: Tensor, num_classes: int) -> Tensor:
    """torch's own fixes the number of classes, which in LongT5 follows the length."""
    return (ids[..., None] == torch.arange(num_classes)).long()


def _save(model: onnx_ir.Model, name: str, ports: Ports, weights: WeightFile, path: Path) -> None:
    graph = model.graph
    ClearMetadataAndDocStringPass()(model)  # stack traces, with this machine's paths
    for node in graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None  # named after symbols that the ports no longer use
    for values, names in ((graph.inputs, ports.inputs), (graph.outputs, ports.outputs)):
        for value, port in zip(values, names, strict=True):
            sizes = zip(dynamic_axes(name, port), value.shape or (), strict=True)
            value.name = port
            value.shape = onnx_ir.Shape([label or size for label, size in sizes])
    for value in graph.initializers.values():
        tensor = value.const_value
        if tensor is not None and tensor.nbytes > _INLINE_BYTES:
            array = tensor.numpy()
            # Named by content, since the graphs' copies of one weight have no name in common.
            key = f"{array.dtype}{array.shape}{xxhash.xxh3_128_hexdigest(array.tobytes())}"
            weights.ensure(key, partial(torch.tensor, array))
            value.const_value = weights.tensor(key, str(value.name))
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", _OPSET)])
    path.write_bytes(onnx_ir.to_proto(model).SerializeToString())


def _network(model: Any) -> Network:
    config = model.config

    def positions(side: str) -> int | None:
        own = getattr(config, side, config)
        own = getattr(own, "text_config", own)
        table = getattr(own, "max_position_embeddings", None)
        table = getattr(config, f"max_{side}_position_embeddings", table)
        # RoBERTa and its kin count positions from after the padding id.
        shifted = table and own.model_type.endswith(("roberta", "camembert"))
        return table - own.pad_token_id - 1 if shifted else table

    return Network(
        vocab_size=model.get_output_embeddings().weight.shape[0],
        source_vocab_size=getattr(config, "src_vocab_size", None)
        or model.get_encoder().get_input_embeddings().weight.shape[0],
        source_positions=positions("encoder"),
        target_positions=positions("decoder"),
        one_token_steps=True,
    )


@contextlib.contextmanager
def _explained(model_type: str, stage: str) -> Iterator[None]:
    """Turn the exporters' chatter into silence, and their failure into its root cause."""
    logger = logging.getLogger("torch")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            warnings.simplefilter("ignore")
            yield
    except Exception as error:  # tracing can fail in any way
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise UnsupportedError(
            f"Tercet has no description of {model_type} models, and tracing failed in {stage}: "
            f"{brief(cause)[:240]}"
        ) from error
    finally:
        logger.setLevel(level)
