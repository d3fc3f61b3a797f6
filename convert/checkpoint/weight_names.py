"""The names of a file's weights: training wrappers' prefixes, and weights that nothing reads."""

import re
from collections.abc import Collection, Iterable
from itertools import takewhile

from convert.checkpoint.tensors import Tensors
from convert.errors import CheckpointError, UnsupportedError

# torch.compile, FSDP and activation checkpointing wrap a module at any depth.
_WRAPPER = re.compile(r"\b_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.")
_TASK_HEAD = re.compile(r"(classification_head|classifier|score|qa_outputs)\.")
_HARMLESS = re.compile(
    r"""
    (^|\.)(
        shared\.weight                                    # a copy of the embeddings
      | EncDecAttention\.relative_attention_bias\.weight  # early T5s saved it, and never read it
      | attn\.(masked_)?bias                              # GPT-2's causal mask
      | rotary_emb\.(inv_freq|cos_cached|sin_cached)      # these follow from the config
      | embed_positions\.(weights|_float_tensor) | position_ids | version
    )$
    | ^(v_head|multiple_choice_head)\.                    # used in training, beside the LM head
    | ^(speech_encoder|t2u_model|vocoder)\.               # the speech side of SeamlessM4T
    """,
    re.VERBOSE,
)


def unwrapped_names(names: Collection[str], base_prefix: str) -> dict[str, str]:
    """Each name as the model itself has it. `base_prefix` is where it keeps its base model."""
    cleaned = {name: _WRAPPER.sub("", name) for name in names}
    paths = [name.split(".") for name in cleaned.values() if not _HARMLESS.search(name)]
    levels = zip(*(path[:-1] for path in paths), strict=False)
    shared = [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, levels)]
    # When the head is tied, every name in the file begins with the base model's.
    inner = {path[len(shared)] for path in paths}
    if shared[-1:] == [base_prefix] and inner.isdisjoint([base_prefix, "lm_head"]):
        shared = shared[:-1]
    prefix = "".join(f"{part}." for part in shared if part not in ("encoder", "decoder"))
    return {name: clean.removeprefix(prefix) for name, clean in cleaned.items()}


def refuse_other_models(names: Collection[str]) -> None:
    """These would otherwise be reported as a missing weight."""
    if heads := sorted(filter(_TASK_HEAD.match, names)):
        raise UnsupportedError(
            f"This checkpoint is a classifier, with the head {_listed(heads)}. Tercet converts "
            "models that generate text."
        )
    if layers := sorted(name for name in names if ".lora_A." in name):
        raise CheckpointError(
            f"The weights hold unmerged LoRA layers, such as {layers[0]}. Save the adapter with "
            "PeftModel.save_pretrained, or call merge_and_unload before saving the model."
        )


def refuse_unused(names: Iterable[str], tensors: Tensors) -> None:
    def is_zero_bias(name: str) -> bool:
        return name.endswith("bias") and name in tensors and not tensors[name].read().any()

    if unused := sorted(x for x in names if not _HARMLESS.search(x) and not is_zero_bias(x)):
        raise CheckpointError(
            f"The model that config.json describes has no place for {_listed(unused)}. Without "
            "them it would not be the model that was trained. Correct config.json, or remove "
            "these weights if generation does not use them."
        )


def _listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
