"""A checkpoint: its config, decoding defaults, tokenizer and tensors."""

import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

from convert.checkpoint import eager
from convert.checkpoint.config import (
    ADAPTER_CONFIG_FILE,
    CONFIG_FILE,
    auto_class,
    is_speech,
    model_class,
    read_config,
    read_generation_config,
)
from convert.checkpoint.hub import MODEL_FILES, Location
from convert.checkpoint.quantization_settings import read_quantization
from convert.checkpoint.quantized import with_quantized_layers
from convert.checkpoint.speech import SpeechSettings, read_speech_settings
from convert.checkpoint.tensors import Tensors, open_tensors, read_json, sha256_of, weight_files
from convert.checkpoint.tokenizers.loading import SourceTokenizer, load_tokenizer
from convert.checkpoint.weight_names import refuse_other_models, refuse_unused, unwrapped_names
from convert.errors import CheckpointError, UnsupportedError, reading
from runtime.bundle.manifest import Precision
from runtime.core.errors import OptionError
from runtime.core.options import checkpoint_defaults


class Checkpoint:
    def __init__(self, location: Location) -> None:
        self.location = location
        self.folder = location.folder  # of the config and the whole model's weights
        self.base: Location | None = None  # of an adapter
        self.named_tokenizer: Location | None = None  # by --tokenizer
        self.notes: list[str] = []  # choices made for the user, which the report shows
        if not (self.folder / CONFIG_FILE).is_file():
            raise CheckpointError(f"{location.name} has no config.json.{_hint(location)}")
        self.raw_config = read_json(self.folder / CONFIG_FILE)
        self.config = read_config(self.folder)
        self.quantization = read_quantization(self.folder, self.raw_config)

    @property
    def model_type(self) -> str:
        return str(self.config.model_type)

    @cached_property
    def files(self) -> list[Path]:
        self.location.fetch(MODEL_FILES)
        return weight_files(self.folder)

    @cached_property
    def names(self) -> dict[str, str]:
        """The model's own name for each weight in the files."""
        return unwrapped_names(self._stored, model_class(self.config).base_model_prefix)

    @cached_property
    def tensors(self) -> Tensors:
        tensors = {name: self._stored[stored] for stored, name in self.names.items()}
        refuse_other_models(tensors)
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
    def tokenizer(self) -> SourceTokenizer | None:
        folder = self.named_tokenizer.folder if self.named_tokenizer else self.find_tokenizer()
        if folder is None and is_speech(self.config):
            raise CheckpointError(
                f"{self.location.name} has no tokenizer. Name the model that it was trained from "
                "with --tokenizer, such as --tokenizer openai/whisper-small."
            )
        if folder is None:
            self.notes.append(
                "The checkpoint has no tokenizer, so the bundle takes and gives token ids. "
                "If the model reads text, convert again with --tokenizer."
            )
            return None
        found = load_tokenizer(folder, self.config)
        self.notes += filter(None, [found.note])
        return found

    @cached_property
    def speech(self) -> SpeechSettings | None:
        if not is_speech(self.config):
            return None
        assert self.tokenizer is not None
        places = filter(None, [self.location, replace(self.location, subfolder=None), self.base])
        generation = read_generation_config(self.settings_folder)
        found = read_speech_settings(self.config, generation, self.tokenizer.tokenizer, places)
        self.notes += found.notes
        return found

    def find_tokenizer(self) -> Path | None:
        """A repository often keeps one tokenizer at its top, for the models in its subfolders."""
        places = dict.fromkeys([self.location, replace(self.location, subfolder=None)])
        return next((place.folder for place in places if place.fetch_tokenizer()), None)

    @property
    def settings_folder(self) -> Path:
        return self.folder

    def decoding_defaults(self) -> dict[str, Any]:
        settings = read_generation_config(self.settings_folder)
        if self.config.is_encoder_decoder and settings.get("decoder_start_token_id") is None:
            # Without these transformers cannot generate, though training knew the start token.
            known = (
                settings.get("bos_token_id"),
                getattr(self.config, "decoder_start_token_id", None),
                self.config.pad_token_id if self.model_type.endswith("t5") else None,
            )
            settings["decoder_start_token_id"] = next((t for t in known if t is not None), None)
        try:
            return checkpoint_defaults(settings)
        except OptionError as error:
            raise UnsupportedError(
                f"In the checkpoint's generation settings: {error} Correct or remove it there."
            ) from None

    def eager_model(self) -> Any:
        """The original in fp32. It shares nothing with `config`, which the bundle is built from."""
        tensors = self.tensors  # which fetches the files, and names one that is damaged
        if self.quantization is not None:
            from convert.checkpoint.lazy_model import lazy_model

            model = lazy_model(auto_class(self.config), read_config(self.folder), tensors)
        else:
            with reading(f"{self.location.name} with transformers"):
                model, account = eager.load_eager(self.folder, self.files, self.names)
            if missing := account["missing_keys"]:  # transformers leaves them random
                raise CheckpointError(f"The checkpoint lacks the weight {min(missing)}.")
            refuse_unused(account["unexpected_keys"], tensors)
        if self.quantization is not None or not eager.auto_can_load(self.folder, self.names):
            model.generation_config = self.eager_generation_config()
        return model

    def eager_generation_config(self) -> Any:
        with reading(f"the generation settings of {self.location.name}"):
            return transformers.GenerationConfig(**read_generation_config(self.settings_folder))

    @cached_property
    def _stored(self) -> Tensors:
        return open_tensors(self.files)


def _hint(location: Location) -> str:
    """A Trainer's folder holds checkpoint-500, checkpoint-1000 and so on: name the latest."""
    if not location.is_folder:
        return " If the model is in a folder of the repository, name that with --subfolder."
    names = (CONFIG_FILE, ADAPTER_CONFIG_FILE)
    inner = [path.parent for name in names for path in location.folder.glob(f"*/{name}")]
    inner.sort(key=lambda path: ([*map(int, re.findall(r"\d+", path.name))], path.name))
    return f" Did you mean {inner[-1]}?" if inner else ""
