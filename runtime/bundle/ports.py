"""The inputs and outputs of the standard layout's graphs, in order. The names are Optimum's."""

from typing import NamedTuple

from runtime.core.request import FEATURES

PAST, PRESENT = "past_key_values", "present"
ALIGNMENT = "alignment_scores"  # a speech model's own output, in both layouts


class Ports(NamedTuple):
    inputs: list[str]
    outputs: list[str]


def standard_ports(layers: int, has_encoder: bool, is_speech: bool = False) -> dict[str, Ports]:
    def cache(prefix: str, *sides: str) -> list[str]:
        return [
            f"{prefix}.{layer}{side}.{part}"
            for layer in range(layers)
            for side in sides
            for part in ("key", "value")
        ]

    if not has_encoder:
        inputs = ["input_ids", "attention_mask", "position_ids"]
        outputs = ["logits", *cache(PRESENT, "")]
        return {
            "decoder_init": Ports(inputs, outputs),
            "decoder_with_past": Ports(inputs + cache(PAST, ""), outputs),
        }
    source = [FEATURES] if is_speech else ["input_ids", "attention_mask"]
    mask = [] if is_speech else ["encoder_attention_mask"]
    return {
        "encoder": Ports(source, ["last_hidden_state"]),
        "decoder_init": Ports(
            ["input_ids", "encoder_hidden_states", *mask],
            ["logits", *cache(PRESENT, ".decoder", ".encoder"), *[ALIGNMENT] * is_speech],
        ),
        "decoder_with_past": Ports(
            ["input_ids", *mask, *cache(PAST, ".decoder", ".encoder")],
            ["logits", *cache(PRESENT, ".decoder")],
        ),
    }


def standard_files(has_encoder: bool) -> dict[str, str]:
    if not has_encoder:  # Optimum runs a decoder-only model's first step with an empty cache
        return {"decoder_init": "decoder_model.onnx", "decoder_with_past": "model.onnx"}
    return {
        "encoder": "encoder_model.onnx",
        "decoder_init": "decoder_model.onnx",
        "decoder_with_past": "decoder_with_past_model.onnx",
    }
