"""A checkpoint: its config, decoding defaults, tokenizer and tensors."""

import copy
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from convert.checkpoint.hub import Location
from convert.checkpoint.quantized import read_quantization, with_quantized_layers
from convert.checkpoint.tensors import Tensors, open_tensors, read_json, sha256_of, weight_files
from convert.checkpoint.tokenizers import load_tokenizer
from convert.errors import CheckpointError, UnsupportedError, reading
from runtime.bundle import Precision
from runtime.decoding.options import checkpoint_defaults
from runtime.errors import OptionError

Config = Any  # a transformers config


class Checkpoint:
    def __init__(self, location: Location) -> None:
        self.location = location
        self.folder = location.folder
        if not (self.folder / "config.json").is_file():
            inner = sorted(path.parent for path in self.folder.glob("*/config.json"))
            hint = f" Did you mean {inner[-1]}?" if inner else ""
            raise CheckpointError(f"{location.name} has no config.json.{hint}")
        self.raw_config = read_json(self.folder / "config.json")
        self.config = _parse_config(self.raw_config, self.folder / "config.json")
        self.quantization = read_quantization(self.folder, self.raw_config)

    @property
    def model_type(self) -> str:
        return str(self.config.model_type)

    @cached_property
    def files(self) -> list[Path]:
        self.location.fetch_weights()
        return weight_files(self.folder)

    @cached_property
    def tensors(self) -> Tensors:
        tensors = open_tensors(self.files)
        if self.quantization is not None:
            return with_quantized_layers(tensors, self.quantization, self.model_type == "gpt2")
        if any(name.endswith(".qweight") for name in tensors):
            raise CheckpointError(
                f"{self.location.name} holds quantized weights, but not their settings: expected "
                "quantization_config in config.json, or a quantize_config.json."
            )
        return tensors

    @property
    def stored_precision(self) -> Precision | None:
        if self.quantization is None:
            return None
        return "int4" if self.quantization.bits == 4 else "int8"

    @cached_property
    def sha256(self) -> str:
        return sha256_of(self.files)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.folder, self.config)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """As transformers finds it: in its own file or, in an old checkpoint, in config.json."""
        path = self.settings_folder / "generation_config.json"
        if path.is_file():
            settings = read_json(path)
        else:
            with reading(self.folder / "config.json"):
                made = transformers.GenerationConfig.from_model_config(
                    copy.deepcopy(self.raw_config)
                )
            settings = made.to_dict()
        if self.config.is_encoder_decoder and settings.get("decoder_start_token_id") is None:
            # Without these transformers cannot generate, though training knew the start token.
            known = (
                settings.get("bos_token_id"),
                getattr(self.config, "decoder_start_token_id", None),
                self.config.pad_token_id if self.model_type.endswith("t5") else None,
            )
            settings["decoder_start_token_id"] = next((t for t in known if t is not None), None)
        return settings

    @property
    def settings_folder(self) -> Path:
        return self.folder

    def decoding_defaults(self) -> dict[str, Any]:
        try:
            return checkpoint_defaults(self.generation_config)
        except OptionError as error:
            raise UnsupportedError(
                f"In the checkpoint's generation settings: {error} Correct or remove it there."
            ) from None

    def eager_model(self) -> Any:
        """The original in fp32, loaded by transformers itself."""
        if self.quantization is not None:
            from convert.checkpoint.lazy_model import lazy_model

            return lazy_model(self.auto_class, self.config, self.tensors)
        _ = self.tensors  # which fetches the files, and names one that is damaged
        with reading(f"{self.location.name} with transformers"):
            model, loading = self.auto_class.from_pretrained(
                self.folder,
                config=self.config,
                generation_config=transformers.GenerationConfig(),
                dtype="float32",
                attn_implementation="eager",
                use_kernels=False,  # or transformers swaps in layers from the hub
                trust_remote_code=False,
                weights_only=True,
                output_loading_info=True,
            )
        if loading["missing_keys"]:  # transformers leaves them random
            raise CheckpointError(
                f"The checkpoint lacks the weight {min(loading['missing_keys'])}."
            )
        return model

    @property
    def auto_class(self) -> Any:
        if self.config.is_encoder_decoder:
            return transformers.AutoModelForSeq2SeqLM
        return transformers.AutoModelForCausalLM


def open_checkpoint(source: str) -> Checkpoint:
    """A folder or hub id, holding a model or an adapter for one."""
    location = Location.find(source)
    if (location.folder / "adapter_config.json").is_file():
        from convert.checkpoint.adapters import AdaptedCheckpoint

        return AdaptedCheckpoint(location)
    return Checkpoint(location)


def _parse_config(raw: dict[str, Any], path: Path) -> Config:
    model_type = raw.get("model_type")
    if not isinstance(model_type, str):
        raise CheckpointError(f'{path} has no model_type. Add one, such as "model_type": "t5".')
    if model_type not in CONFIG_MAPPING:
        raise UnsupportedError(
            f"transformers {transformers.__version__} has no model type {model_type!r}, "
            "and Tercet never runs a checkpoint's own code."
        )
    with reading(path):
        return CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(raw))
