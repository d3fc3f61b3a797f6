"""A GPTQ or AWQ checkpoint's settings. Each is honoured, known to be harmless, or refused."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convert.checkpoint.tensors import read_json
from convert.errors import UnsupportedError

_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")

_HONOURED = {
    *("quant_method", "checkpoint_format", "format", "version", "is_marlin_format"),
    *("bits", "w_bit", "group_size", "q_group_size", "desc_act", "meta", "dynamic", "extra_config"),
}
# The tensors themselves show what these did: which layers are packed, and with what zero points.
_SEEN_IN_THE_TENSORS = {
    *("sym", "zero_point", "static_groups", "act_group_aware", "lm_head", "pack_dtype"),
    *("modules_to_not_convert", "modules_in_block_to_quantize", "inside_layer_modules"),
    *("block_name_to_quantize", "to_quant_block_names", "quant_block_list"),
}
# How the quantizer searched for the weights, and which kernels were to run them.
_HARMLESS = {
    *("damp_percent", "damp_auto_increment", "true_sequential", "mse", "dataset", "tokenizer"),
    *("batch_size", "pad_token_id", "model_seqlen", "max_input_length", "cache_block_outputs"),
    *("module_name_preceding_first_block", "model_name_or_path", "model_file_base_name"),
    *("use_cuda_fp16", "use_exllama", "disable_exllama", "exllama_config", "backend", "device"),
    *("do_fuse", "fuse_max_seq_len", "modules_to_fuse", "offload_to_disk", "pack_impl"),
    *("provider", "autoround_version", "iters", "lr", "minmax_lr", "nsamples", "seqlen", "amp"),
    *("enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input", "scale_dtype"),
    *("gradient_accumulate_steps", "train_bs", "low_gpu_mem_usage", "low_cpu_mem_usage"),
}
# Other values of these change what a layer computes, or how its weights are packed.
_ORDINARY_VALUES: dict[str, tuple[Any, ...]] = {
    "data_type": ("int", "int_sym", "int_asym"),
    "method": ("gptq", "awq"),
    "act_bits": (16, 32),
    "packing_format": ("auto_round:auto_gptq", "auto_round:auto_awq"),
}


@dataclass(frozen=True)
class Quantization:
    format: str  # "gptq", "gptq_v2" or "awq"
    bits: int
    group_size: int  # -1 for one group
    act_order: bool
    borrows: bool  # "gptq" stores zero - 1: was 1 taken from each field, or from the whole word?


def quantization_settings(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """Those in config.json, and any more that a quantizer's own file has."""
    beside = [read_json(folder / name) for name in _FILES if (folder / name).is_file()]
    sources = [*reversed(beside), config.get("quantization_config") or {}]
    return {name: value for part in sources for name, value in part.items() if value is not None}


def read_quantization(folder: Path, config: dict[str, Any]) -> Quantization | None:
    settings = quantization_settings(folder, config)
    if not settings:
        return None
    named = settings.get("quant_method") or settings.get("method")
    method = str(named or ("awq" if "w_bit" in settings else "gptq")).lower()
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        method = "bitsandbytes"
    if method not in ("gptq", "awq"):
        raise UnsupportedError(
            f"Tercet reads GPTQ and AWQ checkpoints, not {method}. Convert the unquantized model, "
            "with --precision int4 or int8."
        )
    label = settings.get("checkpoint_format") or settings.get("format") or settings.get("version")
    label = "marlin" if settings.get("is_marlin_format") else str(label or "").lower()
    if label not in (("", "gptq", "gptq_v2") if method == "gptq" else ("", "gemm")):
        raise UnsupportedError(f"Tercet lacks the {label!r} packing of {method.upper()} weights.")
    _refuse_unknown(settings)
    bits = settings.get("bits", settings.get("w_bit"))
    if bits not in (4, 8):
        raise UnsupportedError(f"Tercet reads weights of 4 or 8 bits, not {bits}.")
    return Quantization(
        format=(label or "gptq") if method == "gptq" else "awq",
        bits=int(bits),
        group_size=settings.get("group_size", settings.get("q_group_size")) or -1,
        act_order=bool(settings.get("desc_act")),
        borrows="gptqmodel" in str((settings.get("meta") or {}).get("quantizer")).lower(),
    )


def _refuse_unknown(settings: dict[str, Any]) -> None:
    known = _HONOURED | _SEEN_IN_THE_TENSORS | _HARMLESS
    for name, value in settings.items():
        is_off = value in (None, False, "", [], {}) or value in _ORDINARY_VALUES.get(name, ())
        if (name, value) == ("backend", "llm-awq") or not (name in known or is_off):
            raise UnsupportedError(
                f"The quantization settings have {name}={str(value)[:60]!r}, which Tercet cannot "
                "honour. Convert the unquantized model, with --precision int4 or int8."
            )
    # GPTQModel has settings for single layers, and may record a rotation only among its notes.
    for overrides in (settings.get("dynamic") or {}).values():
        _refuse_unknown(overrides or {})
    # So has auto-round. Its entries of 16 bits or more are the layers that it left unquantized.
    for layer in (settings.get("extra_config") or {}).values():
        checked = ("act_bits",) if (layer.get("bits") or 0) >= 16 else _ORDINARY_VALUES
        _refuse_unknown({name: layer.get(name) for name in checked})
    if rotation := (settings.get("meta") or {}).get("rotation"):
        _refuse_unknown({"rotation": rotation})
