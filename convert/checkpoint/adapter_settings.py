"""An adapter_config.json, in which every setting is honoured, harmless, or refused by name."""

from pathlib import Path
from typing import Any

from convert.checkpoint.config import ADAPTER_CONFIG_FILE
from convert.checkpoint.tensors import read_json
from convert.errors import UnsupportedError

# peft applies these as it loads and merges the adapter.
_HONOURED = {
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "use_bdlora"),
    *("target_modules", "exclude_modules", "target_parameters", "fan_in_fan_out"),
    *("layers_to_transform", "layers_pattern", "modules_to_save", "trainable_token_indices"),
    *("bias", "lora_bias", "ensure_weight_tying"),
}
# These are records, or matter only in training, or only with a setting that is refused.
_HARMLESS = {
    *("auto_mapping", "peft_version", "inference_mode", "lora_dropout", "runtime_config"),
    *("eva_config", "velora_config", "megatron_core", "qalora_group_size", "merge_weights"),
}
# They change the base's weights with data that the adapter does not hold.
_LOST_BASES = ("loftq", "corda", "astra", "lora_ga")
_GENERATING_TASKS = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM")


def read_adapter_settings(folder: Path) -> dict[str, Any]:
    settings = read_json(folder / ADAPTER_CONFIG_FILE)
    if settings.get("peft_type") != "LORA":
        raise UnsupportedError(f"Tercet merges LoRA adapters, not {settings.get('peft_type')}.")
    if (task := settings.get("task_type")) not in _GENERATING_TASKS:
        raise UnsupportedError(
            f"The adapter's task_type is {task}. Tercet converts models that generate text, "
            "not classifiers or encoders."
        )
    if (start := settings.get("init_lora_weights")) in _LOST_BASES:
        raise UnsupportedError(
            f"init_lora_weights is {start!r}, which altered the base model before training. "
            "Merge the adapter into that altered model with merge_and_unload, and convert that."
        )
    if unknown := [x for x, value in settings.items() if value and x not in _HONOURED | _HARMLESS]:
        raise UnsupportedError(
            f"The adapter sets {' and '.join(unknown)}, which Tercet cannot merge into a model."
        )
    return settings
