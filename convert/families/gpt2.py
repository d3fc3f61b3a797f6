"""GPT-2."""

from typing import Any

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


def describe(config: Any, weights: Weights) -> Architecture:
    width, heads = config.n_embd, config.n_head
    inner, size = config.n_inner or 4 * width, width // heads

    def norm(name: str) -> Norm:
        return weights.layer_norm(name, width, config.layer_norm_epsilon)

    def linear(name: str, inputs: int, outputs: int, part: int = 0, parts: int = 1) -> Linear:
        """GPT-2 stores weights as [inputs, outputs], with query, key and value side by side."""
        weight = weights.get(f"{name}.weight", inputs, parts * outputs)
        bias = weights.get(f"{name}.bias", parts * outputs)
        own = slice(part * outputs, (part + 1) * outputs)
        name = name if parts == 1 else f"{name}.{'qkv'[part]}"
        whole = weight.blocks
        blocks = None if whole is None else lambda: whole().rows(own)
        return Linear(
            name,
            Weight(f"{name}.weight", (outputs, inputs), lambda: weight.load().T[own], blocks),
            Weight(f"{name}.bias", (outputs,), lambda: bias.load()[own]),
        )

    def layer(index: int) -> Layer:
        name = f"transformer.h.{index}"
        query, key, value = (linear(f"{name}.attn.c_attn", width, width, i, 3) for i in range(3))
        output = linear(f"{name}.attn.c_proj", width, width)
        scale = size**-0.5 if config.scale_attn_weights else 1.0
        scale /= index + 1 if config.scale_attn_by_inverse_layer_idx else 1
        return Layer(
            Attention(norm(f"{name}.ln_1"), query, key, value, output, heads, heads, size, scale),
            FeedForward(
                norm(f"{name}.ln_2"),
                up=linear(f"{name}.mlp.c_fc", width, inner),
                down=linear(f"{name}.mlp.c_proj", inner, width),
                activation=activation(config.activation_function),
            ),
        )

    decoder = Stack(
        weights.embedding(["transformer.wte.weight"], config.vocab_size, width),
        tuple(layer(index) for index in range(config.n_layer)),
        max_positions=config.n_positions,
        positions=PositionTable(weights.get("transformer.wpe.weight", config.n_positions, width)),
        final_norm=norm("transformer.ln_f"),
    )
    return Architecture(decoder, Linear("lm_head", weights.head(decoder.table)))
