"""A checkpoint's config and generation config, as transformers reads them."""

import json
import tempfile
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from convert.checkpoint.tensors import read_json
from convert.errors import CheckpointError, UnsupportedError, reading

Config = Any  # a transformers config

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"


def read_config(folder: Path) -> Config:
    """From `AutoConfig`, which may choose another class than the one that the file names."""
    path = folder / CONFIG_FILE
    raw = read_json(path)
    model_type = raw.get("model_type")
    if not isinstance(model_type, str):
        raise CheckpointError(f'{path} has no model_type. Add one, such as "model_type": "t5".')
    if model_type not in CONFIG_MAPPING:
        raise UnsupportedError(
            f"transformers {transformers.__version__} has no model type {model_type!r}, "
            "and Tercet never runs a checkpoint's own code."
        )
    with reading(path), tempfile.TemporaryDirectory() as copy:
        # transformers cannot read a file that begins with a byte-order mark.
        Path(copy, CONFIG_FILE).write_text(json.dumps(raw))
        return transformers.AutoConfig.from_pretrained(copy, trust_remote_code=False)


def read_generation_config(folder: Path) -> dict[str, Any]:
    """From its own file or, in an old checkpoint, from config.json."""
    if (folder / GENERATION_FILE).is_file():
        return read_json(folder / GENERATION_FILE)
    with reading(folder / CONFIG_FILE):
        made = transformers.GenerationConfig.from_model_config(read_json(folder / CONFIG_FILE))
        return dict(made.to_dict())


def is_speech(config: Config) -> bool:
    return bool(config.model_type == "whisper")


def model_class(config: Config) -> Any:
    if is_speech(config):
        return transformers.WhisperForConditionalGeneration
    if config.is_encoder_decoder:
        return transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING[type(config)]
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def auto_class(config: Config) -> Any:
    if is_speech(config):
        return transformers.AutoModelForSpeechSeq2Seq
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM
