"""A LoRA adapter folder, merged into the model that it names."""

import warnings
from functools import cached_property
from pathlib import Path
from typing import Any

import peft
import torch

from convert.checkpoint.hub import Location
from convert.checkpoint.source import Checkpoint
from convert.checkpoint.tensors import Tensors, in_memory, open_tensors, read_json, sha256_of
from convert.checkpoint.tokenizers import has_tokenizer, load_tokenizer
from convert.errors import CheckpointError, UnsupportedError, reading

_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_EMBEDDINGS = ("embed_tokens.", "shared.", "wte.", "lm_head.")


class AdaptedCheckpoint(Checkpoint):
    def __init__(self, adapter: Location) -> None:
        settings = read_json(adapter.folder / "adapter_config.json")
        if settings.get("peft_type") != "LORA":
            raise UnsupportedError(f"Tercet merges LoRA adapters, not {settings.get('peft_type')}.")
        self._base = Checkpoint(_base_of(adapter, settings.get("base_model_name_or_path")))
        if self._base.quantization is not None:
            raise UnsupportedError(
                "An adapter cannot be merged into quantized weights. Set base_model_name_or_path "
                f"in {adapter.folder / 'adapter_config.json'} to the unquantized model."
            )
        super().__init__(self._base.location)
        self.location = adapter
        adapter.fetch_weights()
        files = [adapter.folder / name for name in _ADAPTER_FILES]
        self._file = next((path for path in files if path.is_file()), None)
        if self._file is None:
            raise CheckpointError(f"{adapter.name} has no {_ADAPTER_FILES[0]}.")
        # An adapter trained with added tokens carries the resized embeddings.
        for name, stored in open_tensors([self._file]).items():
            if (
                "lora_" not in name
                and name.endswith("weight")
                and any(e in name for e in _EMBEDDINGS)
            ):
                self.config.vocab_size = self.raw_config["vocab_size"] = stored.shape[0]

    @cached_property
    def sha256(self) -> str:
        return sha256_of([*self._base.files, *filter(None, [self._file])])

    @cached_property
    def tensors(self) -> Tensors:
        with reading(f"the adapter {self.location.name}"):
            return in_memory(self._adapted().merge_and_unload().state_dict())

    @cached_property
    def tokenizer(self) -> Any:
        own = self.location.folder
        return load_tokenizer(own if has_tokenizer(own) else self.folder, self.config)

    @property
    def settings_folder(self) -> Path:
        own = self.location.folder
        return own if (own / "generation_config.json").is_file() else self.folder

    def eager_model(self) -> Any:
        """With the adapter left unmerged, so that parity checks the merge too."""
        return self._adapted().get_base_model()

    def _adapted(self) -> Any:
        model = self._base.eager_model()
        if model.config.vocab_size != self.config.vocab_size:
            model.resize_token_embeddings(self.config.vocab_size, mean_resizing=False)
        with reading(f"the adapter {self.location.name}"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", message=".*missing adapter keys")
            adapted = peft.PeftModel.from_pretrained(
                model, self.location.folder, torch_device="cpu"
            )
        # Merging into a weight that the embeddings and the head share would change both.
        seen = set()
        for module in adapted.modules():
            weight = dict(module.named_parameters(recurse=False)).get("weight")
            if weight is not None and weight.data_ptr() in seen:
                module.weight = torch.nn.Parameter(weight.detach().clone())
            elif weight is not None:
                seen.add(weight.data_ptr())
        return adapted.eval()


def _base_of(adapter: Location, name: object) -> Location:
    cure = f"Set base_model_name_or_path in {adapter.folder / 'adapter_config.json'}."
    if not isinstance(name, str) or not name:
        raise CheckpointError(f"The adapter does not name its base model. {cure}")
    try:
        return Location.find(name)
    except CheckpointError as error:
        raise CheckpointError(f"The adapter's base model: {error} {cure}") from None
