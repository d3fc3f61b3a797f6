"""Llama, Mistral, Ministral, Qwen2 and Qwen3."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from convert.errors import UnsupportedError
from convert.families.weights import Weights, activation
from convert.network.architecture import (
    Architecture,
    Attention,
    FeedForward,
    Layer,
    Linear,
    Norm,
    Rotary,
    Stack,
    Weight,
)

# The other kinds change their frequencies with the length, which a cache cannot follow.
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")


def describe(config: Any, weights: Weights) -> Architecture:
    kind, width, inner = config.model_type, config.hidden_size, config.intermediate_size
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    size = getattr(config, "head_dim", None) or width // heads
    output_bias = kind in ("llama", "qwen3") and config.attention_bias
    input_bias, mlp_bias = output_bias or kind == "qwen2", kind == "llama" and config.mlp_bias

    def norm(name: str, size: int = width) -> Norm:
        return weights.rms_norm(name, size, config.rms_norm_eps)

    def layer(index: int) -> Layer:
        name = f"model.layers.{index}"
        query, key, value = (
            weights.linear(f"{name}.self_attn.{part}_proj", width, count * size, bias=input_bias)
            for part, count in (("q", heads), ("k", kv_heads), ("v", kv_heads))
        )
        attention = Attention(
            norm(f"{name}.input_layernorm"),
            query,
            key,
            value,
            weights.linear(f"{name}.self_attn.o_proj", heads * size, width, bias=output_bias),
            heads,
            kv_heads,
            size,
            scale=size**-0.5,
            query_norm=norm(f"{name}.self_attn.q_norm", size) if kind == "qwen3" else None,
            key_norm=norm(f"{name}.self_attn.k_norm", size) if kind == "qwen3" else None,
            window=_window(config, index),
        )
        block = FeedForward(
            norm(f"{name}.post_attention_layernorm"),
            gate=weights.linear(f"{name}.mlp.gate_proj", width, inner, bias=mlp_bias),
            up=weights.linear(f"{name}.mlp.up_proj", width, inner, bias=mlp_bias),
            down=weights.linear(f"{name}.mlp.down_proj", inner, width, bias=mlp_bias),
            activation=activation(config.hidden_act),
        )
        return Layer(attention, block)

    decoder = Stack(
        weights.embedding(["model.embed_tokens.weight"], config.vocab_size, width),
        tuple(layer(index) for index in range(config.num_hidden_layers)),
        max_positions=_max_positions(config),
        rotary=_rotary(config, size),
        final_norm=norm("model.norm"),
    )
    return Architecture(decoder, Linear("lm_head", weights.head(decoder.table)))


def _window(config: Any, index: int) -> int | None:
    slides = config.model_type == "mistral" or (
        config.model_type != "llama" and config.layer_types[index] == "sliding_attention"
    )
    return config.sliding_window if slides else None


def _max_positions(config: Any) -> int:
    """Checkpoints extended by scaling often keep their original max_position_embeddings."""
    rope, stated = config.rope_parameters, config.max_position_embeddings
    if rope["rope_type"] == "linear":
        return int(stated * rope["factor"])
    if rope["rope_type"] != "yarn":
        return int(stated)
    return int(max(stated, rope["original_max_position_embeddings"] * (rope.get("factor") or 1)))


def _rotary(config: Any, size: int) -> Rotary:
    rope = config.rope_parameters
    if rope["rope_type"] not in _FIXED_ROPES:
        raise UnsupportedError(
            f"Tercet's network lacks {rope['rope_type']!r} rope. It has {', '.join(_FIXED_ROPES)}."
        )
    if (rope.get("partial_rotary_factor") or 1) != 1:
        raise UnsupportedError("Tercet's network lacks partial_rotary_factor.")
    if rope["rope_type"] == "default":
        frequencies, scale = 1 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return Rotary(Weight.of("rotary_frequencies", frequencies), float(scale))
