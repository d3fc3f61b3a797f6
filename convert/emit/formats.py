"""Writing a checkpoint's graphs in the format and layout that were asked for."""

import json
from collections.abc import Callable
from pathlib import Path

from convert.checkpoint.source import Checkpoint
from convert.checkpoint.speech import EXTRACTOR_FILE
from convert.emit.emitted import Emitted
from convert.emit.onnx.fast_layout import cache_shapes, write_fast
from convert.emit.onnx.staged_encoder import stage_count
from convert.emit.onnx.standard_layout import write_standard
from convert.network.architecture import Architecture
from convert.quantize.plan import Plan
from convert.settings import Settings
from runtime.bundle.manifest import Network


def write_graphs(
    checkpoint: Checkpoint,
    architecture: Architecture | None,
    settings: Settings,
    plan: Plan,
    folder: Path,
    count: Callable[[int], object],
) -> tuple[Emitted, Network]:
    if settings.format == "onnx" and settings.layout == "standard":
        _write_configs(checkpoint, folder)
    if architecture is None:
        from convert.emit.onnx.traced import write_traced

        return write_traced(checkpoint, folder, count)
    network = network_of(architecture)
    if settings.format == "torchscript":
        from convert.emit.torch.torchscript import write_torchscript

        emitted = write_torchscript(architecture, plan, folder, count)
    elif settings.layout == "standard":
        emitted = write_standard(architecture, folder, count)
    else:
        emitted = write_fast(architecture, plan, folder, count)
        network.self_cache, network.cross_cache = cache_shapes(architecture, plan.cache_scales)
        if architecture.encoder is not None and architecture.front_end is None:
            network.encoder_stages = stage_count(architecture.encoder)
    return emitted, network


def network_of(architecture: Architecture) -> Network:
    encoder, (self_cache, cross_cache) = architecture.encoder, cache_shapes(architecture)
    windows = [layer.self_attention.window for layer in architecture.decoder.layers]
    front_end = architecture.front_end
    return Network(
        vocab_size=architecture.head.weight.shape[0],
        source_vocab_size=encoder.table.shape[0] if encoder and not front_end else None,
        mel_bands=front_end.mel_bands if front_end else None,
        source_positions=encoder.max_positions if encoder else None,
        target_positions=architecture.decoder.max_positions,
        self_cache=self_cache,
        cross_cache=cross_cache,
        sliding_window=max(filter(None, windows), default=None),
        attention_heads=max(
            layer.self_attention.heads for stack in architecture.stacks for layer in stack.layers
        ),
    )


def _write_configs(checkpoint: Checkpoint, folder: Path) -> None:
    """Optimum reads these beside the graphs."""

    def public(config: dict[str, object]) -> dict[str, object]:
        return {
            name: public(value) if isinstance(value, dict) else value
            for name, value in config.items()
            if name not in ("_name_or_path", "name_or_path", "quantization_config")
        }

    files = {
        "config.json": public(checkpoint.raw_config),
        "generation_config.json": checkpoint.decoding_defaults(),
    }
    if speech := checkpoint.speech:
        files["generation_config.json"] |= speech.generation
        files[EXTRACTOR_FILE] = speech.extractor.to_dict()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=1), encoding="utf-8")
