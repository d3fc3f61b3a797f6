"""Whisper, with its turbo and distilled models: BART's layers behind a convolutional front end."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from convert.families.bart import EPSILON, layers
from convert.families.weights import Weights
from convert.network.architecture import (
    Architecture,
    Convolution,
    FrontEnd,
    Layer,
    Linear,
    PositionTable,
    Stack,
    Weight,
)

_HEAD = "proj_out.weight"
_TAPS = 3


def describe(config: Any, weights: Weights) -> Architecture:
    """transformers never applies a Whisper's `scale_embedding`, so neither does this."""
    width, bands = config.d_model, config.num_mel_bins

    def convolution(name: str, inputs: int, stride: int) -> Convolution:
        kernel = weights.get(f"{name}.weight", width, inputs, _TAPS)
        matrix = Weight(kernel.name, (width, _TAPS * inputs), lambda: kernel.load().mT.flatten(1))
        return Convolution(Linear(name, matrix, weights.get(f"{name}.bias", width)), stride)

    def stack(side: str, embedding: Weight | FrontEnd, length: int, **more: Any) -> Stack:
        norm = weights.layer_norm(f"model.{side}.layer_norm", width, EPSILON)
        own = layers(config, weights, side, key_bias=False)
        return Stack(embedding, own, max_positions=length, final_norm=norm, **more)

    sources, targets = config.max_source_positions, config.max_target_positions
    front_end = FrontEnd(
        bands,
        (
            convolution("model.encoder.conv1", bands, 1),
            convolution("model.encoder.conv2", width, 2),
        ),
        weights.get("model.encoder.embed_positions.weight", sources, width),
    )
    names = ["model.decoder.embed_tokens.weight"]
    table = weights.embedding(names, config.vocab_size, width, head=_HEAD)
    positions = PositionTable(weights.get("model.decoder.embed_positions.weight", targets, width))
    return Architecture(
        stack("decoder", table, targets, positions=positions),
        Linear("proj_out", weights.head(table, _HEAD)),
        stack("encoder", front_end, sources),
    )


def with_alignment_heads(
    architecture: Architecture, heads: Sequence[Sequence[int]]
) -> Architecture:
    """Each of `heads` is a decoder layer's index, and that of a head of its cross-attention."""

    def marked(index: int, layer: Layer) -> Layer:
        assert layer.cross_attention is not None
        own = tuple(head for at, head in heads if at == index)
        return replace(layer, cross_attention=replace(layer.cross_attention, alignment_heads=own))

    own = tuple(marked(*entry) for entry in enumerate(architecture.decoder.layers))
    return replace(architecture, decoder=replace(architecture.decoder, layers=own))
