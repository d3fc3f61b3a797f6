"""BART, mBART, Marian, M2M100 and NLLB, Pegasus, and Blenderbot."""

import math
from typing import Any, Literal, NamedTuple

import torch

from convert.families.weights import Weights, activation
from convert.network.architecture import (
    Architecture,
    Attention,
    FeedForward,
    Layer,
    Linear,
    Norm,
    PositionTable,
    Stack,
    Weight,
)


class Variant(NamedTuple):
    norm_first: bool  # and then once more after the last layer
    embedding_norm: bool
    positions: Literal["learned", "sinusoid", "fairseq"]
    offset: int = 0


EPSILON = 1e-5

_VARIANTS = {
    "bart": Variant(False, True, "learned", offset=2),
    "mbart": Variant(True, True, "learned", offset=2),
    "marian": Variant(False, False, "sinusoid"),
    "m2m_100": Variant(True, False, "fairseq"),
    "pegasus": Variant(True, False, "sinusoid"),
    "blenderbot": Variant(True, False, "learned"),
}
_SHARED = [
    f"model.{part}.weight" for part in ("shared", "decoder.embed_tokens", "encoder.embed_tokens")
]


def describe(config: Any, weights: Weights) -> Architecture:
    variant, width = _VARIANTS[config.model_type], config.d_model
    shares = getattr(config, "share_encoder_decoder_embeddings", True)  # only Marian may not

    def norm(name: str) -> Norm:
        return weights.layer_norm(name, width, EPSILON)

    def stack(side: str, vocab_size: int) -> Stack:
        name = f"model.{side}"
        tables = [f"{name}.embed_tokens.weight", *(_SHARED if shares else ())]
        return Stack(
            weights.embedding(tables, vocab_size, width),
            layers(config, weights, side, key_bias=True),
            max_positions=config.max_position_embeddings,
            embedding_scale=math.sqrt(width) if config.scale_embedding else 1.0,
            positions=_positions(config, weights, variant, f"{name}.embed_positions.weight"),
            embedding_norm=norm(f"{name}.layernorm_embedding") if variant.embedding_norm else None,
            norm_first=variant.norm_first,
            final_norm=norm(f"{name}.layer_norm") if variant.norm_first else None,
        )

    encoder = stack("encoder", config.vocab_size)
    vocab_size = config.vocab_size if shares else config.decoder_vocab_size
    decoder, bias = stack("decoder", vocab_size), None
    if "final_logits_bias" in weights and config.model_type != "m2m_100":
        row = weights.get("final_logits_bias", 1, vocab_size).load()[0]
        bias = Weight.of("final_logits_bias", row.clone()) if row.any() else None
    return Architecture(decoder, Linear("lm_head", weights.head(decoder.table), bias), encoder)


def layers(config: Any, weights: Weights, side: str, *, key_bias: bool) -> tuple[Layer, ...]:
    """Those of the "encoder" or the "decoder". Whisper has the same, with no bias on its keys."""
    width, heads = config.d_model, getattr(config, f"{side}_attention_heads")
    inner, size = getattr(config, f"{side}_ffn_dim"), width // heads

    def attention(name: str) -> Attention:
        query, key, value, output = (
            weights.linear(f"{name}.{part}_proj", width, width, bias=key_bias or part != "k")
            for part in ("q", "k", "v", "out")
        )
        norm = weights.layer_norm(f"{name}_layer_norm", width, EPSILON)
        return Attention(norm, query, key, value, output, heads, heads, size, size**-0.5)

    def layer(name: str) -> Layer:
        block = FeedForward(
            weights.layer_norm(f"{name}.final_layer_norm", width, EPSILON),
            up=weights.linear(f"{name}.fc1", width, inner, bias=True),
            down=weights.linear(f"{name}.fc2", inner, width, bias=True),
            activation=activation(config.activation_function),
        )
        cross = attention(f"{name}.encoder_attn") if side == "decoder" else None
        return Layer(attention(f"{name}.self_attn"), block, cross)

    depth = getattr(config, f"{side}_layers")
    return tuple(layer(f"model.{side}.layers.{index}") for index in range(depth))


def _positions(config: Any, weights: Weights, variant: Variant, name: str) -> PositionTable:
    count, width = config.max_position_embeddings, config.d_model
    if variant.positions == "fairseq":
        pad, half = config.pad_token_id, width // 2
        rates = torch.exp(torch.arange(half).float() * -(math.log(10000) / (half - 1)))
        angles = torch.arange(count + pad + 1).float()[:, None] * rates
        table = torch.cat([angles.sin(), angles.cos(), torch.zeros(len(angles), width % 2)], 1)
        table[pad] = 0
        return PositionTable(Weight.of("sinusoids", table), offset=pad + 1, padding_id=pad)
    if variant.positions == "learned" or name in weights:
        return PositionTable(weights.get(name, count + variant.offset, width), variant.offset)
    periods = 10000 ** (torch.arange(0, width, 2).double() / width)
    angles = torch.arange(count).double()[:, None] / periods
    table = torch.cat([angles.sin(), angles[:, : width // 2].cos()], 1)
    return PositionTable(Weight.of("sinusoids", table.float()))
