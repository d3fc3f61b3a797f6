"""A LoRA adapter, merged into its base model."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import peft
import torch

from convert.checkpoint import eager
from convert.checkpoint.adapter_settings import read_adapter_settings
from convert.checkpoint.config import CONFIG_FILE, GENERATION_FILE, is_speech
from convert.checkpoint.hub import ADAPTER_FILES, Location
from convert.checkpoint.merge_detection import is_merged
from convert.checkpoint.quantization_settings import quantization_settings
from convert.checkpoint.source import Checkpoint
from convert.checkpoint.tensors import Tensors, in_memory, open_tensors, read_json, sha256_of
from convert.checkpoint.tokenizers.loading import SourceTokenizer
from convert.errors import CheckpointError, UnsupportedError, reading

_EMBEDDINGS = ("embed_tokens.", "shared.", "wte.", "lm_head.", "proj_out.")
_STARTS_FROM_ITS_BASE = ("pissa", "olora", "mica")


class AdaptedCheckpoint(Checkpoint):
    def __init__(self, adapter: Location, base: Location | None = None) -> None:
        """`base` takes the place of the model that the adapter names."""
        self._settings = read_adapter_settings(adapter.folder)
        self._names_its_base = base is None
        self._base = _unquantized(base or _named_base(self._settings))
        super().__init__(self._base.location)
        self.location, self.base = adapter, self._base.location
        adapter.fetch(ADAPTER_FILES)
        files = [adapter.folder / name for (name,) in ADAPTER_FILES]
        self._file = next((path for path in files if path.is_file()), files[0])
        if not self._file.is_file():
            raise CheckpointError(f"{adapter.name} has no {self._file.name}.")
        # An adapter trained with added tokens carries the resized embeddings.
        for name, stored in open_tensors([self._file]).items():
            is_table = name.endswith("weight") and any(part in name for part in _EMBEDDINGS)
            if is_table and "lora_" not in name:
                self.config.vocab_size = self.raw_config["vocab_size"] = stored.shape[0]

    @cached_property
    def sha256(self) -> str:
        return sha256_of([*self._base.files, self._file])

    @cached_property
    def tensors(self) -> Tensors:
        adapted = self._adapted()
        # Merging into a weight that the embeddings and the head share would change both.
        seen = set()
        for module in adapted.modules():
            weight = dict(module.named_parameters(recurse=False)).get("weight")
            if weight is not None and weight.data_ptr() in seen:
                module.weight = torch.nn.Parameter(weight.detach().clone())
            elif weight is not None:
                seen.add(weight.data_ptr())
        with self._reading():
            return in_memory(adapted.merge_and_unload().state_dict())

    @cached_property
    def tokenizer(self) -> SourceTokenizer | None:
        found, before = super().tokenizer, getattr(self._base.config, "vocab_size", 0)
        grown = getattr(self.config, "vocab_size", 0) - before
        lacks_them = found is not None and grown > 0 and len(found.tokenizer) <= before
        if lacks_them and self.named_tokenizer is None and super().find_tokenizer() is None:
            raise CheckpointError(
                f"The adapter adds {grown} tokens to the embeddings, but was saved without the "
                "tokenizer that has them. Name that tokenizer's folder with --tokenizer."
            )
        return found

    def find_tokenizer(self) -> Path | None:
        return super().find_tokenizer() or self._base.find_tokenizer()

    @property
    def settings_folder(self) -> Path:
        own = self.location.folder
        return own if (own / GENERATION_FILE).is_file() else self.folder

    def eager_model(self) -> Any:
        """With the adapter left unmerged, so that parity checks the merge too."""
        model = (self._auto_adapted() or self._adapted()).get_base_model()
        if self.settings_folder != self.folder:
            model.generation_config = self.eager_generation_config()
        return model

    def is_merged_already(self) -> bool | None:
        """Whether the base's weights hold the adapter's update, or None if that cannot be told."""
        if str(self._settings.get("init_lora_weights")).startswith(_STARTS_FROM_ITS_BASE):
            return None
        layers = (x for x in self._adapted().modules() if isinstance(x, peft.tuners.lora.Linear))
        with torch.no_grad():
            return is_merged(
                (x.get_base_layer().weight, x.get_delta_weight("default")) for x in layers
            )

    def _auto_adapted(self) -> Any | None:
        """By `AutoPeftModel`, which finds the base itself. None where it cannot load the folder."""
        base = self._base
        # For .bin weights on the hub, transformers would ask a bot there to convert them.
        is_quiet = base.location.is_folder or base.files[0].suffix == ".safetensors"
        is_plain = eager.auto_can_load(base.folder, base.names) and not eager.is_mistied(base.names)
        if self._names_its_base and is_quiet and is_plain:
            auto = peft.AutoPeftModelForCausalLM
            auto = peft.AutoPeftModelForSeq2SeqLM if self.config.is_encoder_decoder else auto
            auto = peft.AutoPeftModel if is_speech(self.config) else auto
            with suppress(CheckpointError), self._reading():
                adapted = auto.from_pretrained(str(self.location.folder.absolute()), **eager.EAGER)
                # It gives random embeddings to any tokens that the tokenizer alone has.
                if adapted.get_input_embeddings().weight.shape[0] == self.config.vocab_size:
                    return adapted.eval()
        return None

    def _adapted(self) -> Any:
        model = self._base.eager_model()
        if model.config.vocab_size != self.config.vocab_size:
            model.resize_token_embeddings(self.config.vocab_size, mean_resizing=False)
        with self._reading():
            config = peft.PeftConfig.from_peft_type(**self._settings)
            return peft.PeftModel.from_pretrained(
                model, self.location.folder, config=config, torch_device="cpu"
            ).eval()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with reading(f"the adapter {self.location.name}"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", message=".*(missing|unexpected) adapter keys")
            yield


def _named_base(settings: dict[str, Any]) -> Location:
    name = settings.get("base_model_name_or_path")
    if not isinstance(name, str) or not name:
        raise CheckpointError("The adapter does not name its base model. Name it with --base.")
    revision = None if Path(name).expanduser().is_dir() else settings.get("revision")
    try:
        return Location.find(name, revision)
    except CheckpointError as error:
        raise CheckpointError(
            f"The adapter's base model: {error} Or name it with --base."
        ) from None


def _unquantized(base: Location) -> Checkpoint:
    config = base.folder / CONFIG_FILE
    if config.is_file() and quantization_settings(base.folder, read_json(config)):
        raise UnsupportedError(
            f"The adapter's base, {base.name}, is quantized, and an adapter cannot be merged into "
            "quantized weights. Name the unquantized model with --base."
        )
    return Checkpoint(base)
