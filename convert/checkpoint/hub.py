"""Finding a source's files, in a folder or on the Hugging Face hub."""

import re
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

from convert.errors import CheckpointError
from runtime.bundle import MANIFEST
from runtime.errors import brief

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_SMALL_FILES = ["*.json", "*.model", "*.spm", "*.txt", "*.jinja"]
# Repositories often hold the same weights in several forms; the first found is enough.
_WEIGHT_FILES = [
    ["model.safetensors", "model-*.safetensors", "adapter_model.safetensors"],
    ["pytorch_model*.bin", "adapter_model.bin"],
    ["*.safetensors"],
    ["gptq_model*.bin"],
]


@dataclass(frozen=True)
class Location:
    name: str  # as the user gave it
    folder: Path
    is_folder: bool

    @classmethod
    def find(cls, source: str) -> "Location":
        """Locate a source. From the hub, this fetches all but the weights."""
        folder = Path(source).expanduser()
        if (folder / MANIFEST).is_file():
            raise CheckpointError(f"{source} is a bundle already. Give the original checkpoint.")
        if folder.is_dir():
            return cls(source, folder, True)
        if folder.exists():
            raise CheckpointError(f"{source} is a file. Give the folder that holds config.json.")
        if not _HUB_ID.fullmatch(source):
            raise CheckpointError(f"The folder {source} does not exist.")
        return cls(source, _download(source, _SMALL_FILES), False)

    def fetch_weights(self) -> None:
        for patterns in () if self.is_folder else _WEIGHT_FILES:
            _download(self.name, patterns)
            if any(any(self.folder.glob(pattern)) for pattern in patterns):
                return


def _download(hub_id: str, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(hub_id, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # from the hub's client, or from the HTTP library beneath it
        raise CheckpointError(
            f"{hub_id} is not a folder here, and the hub did not serve it. Check the name, the "
            f"connection and, for a private model, your login. ({brief(error)[:160]})"
        ) from error
