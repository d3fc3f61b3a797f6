"""The original model in fp32, loaded by transformers from the checkpoint's own files."""

import codecs
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from convert.checkpoint.config import (
    ADAPTER_CONFIG_FILE,
    CONFIG_FILE,
    GENERATION_FILE,
    auto_class,
    model_class,
    read_config,
)
from convert.checkpoint.tensors import USUAL_NAMES

_TABLE = "coder.embed_tokens.weight"

EAGER = {
    "dtype": "float32",
    "attn_implementation": "eager",
    "use_kernels": False,  # or transformers swaps in layers from the hub
    "trust_remote_code": False,
    "weights_only": True,
}


def auto_can_load(folder: Path, names: Mapping[str, str]) -> bool:
    """Whether an `Auto` class would load this folder's weights, and nothing else."""
    usual = [folder / f"{name}{end}" for name in USUAL_NAMES for end in ("", ".index.json")]
    return (
        any(path.is_file() for path in usual)
        and all(stored == name for stored, name in names.items())
        and not (folder / ADAPTER_CONFIG_FILE).exists()
        and not any(
            path.read_bytes().startswith(codecs.BOM_UTF8)
            for name in (CONFIG_FILE, GENERATION_FILE, "*.index.json")
            for path in folder.glob(name)
        )
    )


def load_eager(folder: Path, files: list[Path], names: Mapping[str, str]) -> tuple[Any, Any]:
    """The model, and transformers' account of missing and unexpected weights.

    `names` maps each name in the files to the model's own.
    """
    config = read_config(folder)
    if auto_can_load(folder, names):
        loaded = auto_class(config).from_pretrained(folder, output_loading_info=True, **EAGER)
    else:
        loaded = model_class(config).from_pretrained(
            None, config=config, state_dict=_state(files, names), output_loading_info=True, **EAGER
        )
    model, account = loaded
    if is_mistied(names):
        _restore_embeddings(model, _state(files, names))
    return model, account


def is_mistied(names: Mapping[str, str]) -> bool:
    """Given embeddings and no `shared.weight`, transformers can tie them to the wrong table."""
    own = names.values()
    is_safe = any(x.endswith(("shared.weight", "encoder.conv1.weight")) for x in own)  # or Whisper
    return any(x.endswith(_TABLE) for x in own) and not is_safe


def _restore_embeddings(model: Any, state: Mapping[str, torch.Tensor]) -> None:
    tables = [name for name in state if name.endswith(_TABLE)]
    for side, module in (("encoder", model.get_encoder()), ("decoder", model.get_decoder())):
        if hasattr(module, "embed_tokens"):
            name = next((name for name in tables if side in name), tables[0])
            module.embed_tokens.weight = torch.nn.Parameter(state[name].float())
    if "lm_head.weight" in state:
        model.lm_head.weight = torch.nn.Parameter(state["lm_head.weight"].float())


def _state(files: list[Path], names: Mapping[str, str]) -> dict[str, torch.Tensor]:
    state: dict[str, torch.Tensor] = {}
    for path in files:
        is_pickled = path.suffix != ".safetensors"
        state |= torch.load(path, "cpu", weights_only=True) if is_pickled else load_file(path)
    return {name: state[stored] for stored, name in names.items()}
