"""The families of models that have a description, found by `model_type`."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from transformers.models.auto.modeling_auto import (
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES as _SEQ2SEQ,
)

from convert.checkpoint.source import Checkpoint
from convert.checkpoint.weight_names import refuse_unused
from convert.errors import UnsupportedError
from convert.families.weights import Weights
from convert.families.whisper import with_alignment_heads
from convert.network.architecture import Architecture
from runtime.core.errors import OptionError, suggestion

# A family is the module of that name, with a function `describe(config, weights)`.
FAMILIES = {
    "t5": ("t5", "mt5", "umt5"),
    "bart": ("bart", "mbart", "marian", "m2m_100", "pegasus", "blenderbot"),
    "llama": ("llama", "mistral", "ministral", "qwen2", "qwen3"),
    "gpt2": ("gpt2",),
    "whisper": ("whisper",),
}
FAMILY_OF = {model_type: family for family, types in FAMILIES.items() for model_type in types}


def check_family(asked: str, model_type: str) -> None:
    """The family that the user named must be the checkpoint's."""
    asked = asked.lower()
    actual = FAMILY_OF.get(model_type, model_type)
    if asked == "auto" or FAMILY_OF.get(asked, asked) == actual:
        return
    if asked not in FAMILY_OF:
        hint = suggestion(asked, FAMILY_OF)
        raise OptionError(f"Unknown family {asked!r}.{hint} This checkpoint's is {actual!r}.")
    raise OptionError(f"This is a {model_type} checkpoint, not {asked}. Use {actual!r} or 'auto'.")


def must_trace(checkpoint: Checkpoint) -> bool:
    """Whether a checkpoint has no description, and so takes the traced route."""
    if checkpoint.model_type in FAMILY_OF:
        return False
    if checkpoint.config.is_encoder_decoder and checkpoint.model_type in _SEQ2SEQ:
        return True
    raise UnsupportedError(
        f"Tercet has no description of {checkpoint.model_type!r} models, and traces only "
        f"text-to-text encoder-decoders. It has: {', '.join(FAMILY_OF)}."
    )


def describe(checkpoint: Checkpoint) -> Architecture:
    family = FAMILY_OF[checkpoint.model_type]
    config = checkpoint.config
    if config.is_encoder_decoder != (family in ("t5", "bart", "whisper")):
        raise UnsupportedError(
            f"Tercet lacks {config.model_type} with is_encoder_decoder={config.is_encoder_decoder}."
        )
    for feature in ("auto_map", "add_cross_attention", "pruned_heads", "per_layer_config"):
        if checkpoint.raw_config.get(feature) and _changes_the_model(feature, checkpoint):
            raise UnsupportedError(f"config.json sets {feature}, which Tercet's network lacks.")
    function: Callable[[Any, Any], Architecture] = import_module(f"{__name__}.{family}").describe
    # T5's config class hides an explicit `false`, which is what says that a head must be present.
    tied_head = checkpoint.raw_config.get("tie_word_embeddings", config.tie_word_embeddings)
    weights = Weights(checkpoint.tensors, bool(tied_head))
    architecture = function(config, weights)
    refuse_unused(weights.unused(), checkpoint.tensors)
    if checkpoint.speech is not None:
        return with_alignment_heads(architecture, checkpoint.speech.alignment_heads)
    return architecture


def _changes_the_model(feature: str, checkpoint: Checkpoint) -> bool:
    """A checkpoint's own code is never run, so one that has a model class of its own is refused."""
    return feature != "auto_map" or any("Model" in key for key in checkpoint.raw_config[feature])
