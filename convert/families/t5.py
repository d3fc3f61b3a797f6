"""T5, T5 v1.1, Flan-T5, mT5, UMT5 and ByT5."""

from typing import Any

from convert.families.weights import Weights, activation
from convert.network.architecture import (
    Architecture,
    Attention,
    FeedForward,
    Layer,
    Linear,
    Norm,
    RelativeBias,
    Stack,
)

_SHARED = ("shared.weight", "decoder.embed_tokens.weight", "encoder.embed_tokens.weight")


def describe(config: Any, weights: Weights) -> Architecture:
    width, inner = config.d_model, config.num_heads * config.d_kv
    table = (config.vocab_size, width)

    def norm(name: str) -> Norm:
        return weights.rms_norm(name, width, config.layer_norm_epsilon)

    def attention(block: str, kind: str, bias: RelativeBias | None) -> Attention:
        query, key, value = (
            weights.linear(f"{block}.{kind}.{part}", width, inner, bias=False) for part in "qkv"
        )
        return Attention(
            norm(f"{block}.layer_norm"),
            query,
            key,
            value,
            weights.linear(f"{block}.{kind}.o", inner, width, bias=False),
            heads=config.num_heads,
            kv_heads=config.num_heads,
            head_size=config.d_kv,
            scale=1.0,
            relative_bias=bias,
        )

    def feed_forward(block: str) -> FeedForward:
        def widen(part: str) -> Linear:
            return weights.linear(f"{block}.DenseReluDense.{part}", width, config.d_ff, bias=False)

        return FeedForward(
            norm(f"{block}.layer_norm"),
            gate=widen("wi_0") if config.is_gated_act else None,
            up=widen("wi_1" if config.is_gated_act else "wi"),
            down=weights.linear(f"{block}.DenseReluDense.wo", config.d_ff, width, bias=False),
            activation=activation(config.dense_act_fn),
            outgrows_fp16=True,
        )

    def stack(side: str, depth: int) -> Stack:
        layers, bias = [], None
        for index in range(depth):
            block = f"{side}.block.{index}.layer"
            if index == 0 or config.model_type == "umt5":  # the others share the first layer's
                name = f"{block}.0.SelfAttention.relative_attention_bias.weight"
                buckets = weights.get(name, config.relative_attention_num_buckets, config.num_heads)
                bias = RelativeBias(buckets, config.relative_attention_max_distance)
            own = attention(f"{block}.0", "SelfAttention", bias)
            cross = attention(f"{block}.1", "EncDecAttention", None) if side == "decoder" else None
            layers.append(Layer(own, feed_forward(f"{block}.{2 if cross else 1}"), cross))
        embedding = weights.embedding([f"{side}.embed_tokens.weight", *_SHARED], *table)
        return Stack(embedding, tuple(layers), final_norm=norm(f"{side}.final_layer_norm"))

    encoder = stack("encoder", config.num_layers)
    decoder = stack("decoder", config.num_decoder_layers)
    scale = width**-0.5 if getattr(config, "scale_decoder_outputs", False) else 1.0
    return Architecture(decoder, Linear("lm_head", weights.head(decoder.table)), encoder, scale)
