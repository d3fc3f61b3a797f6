"""A checkpoint's tensors, read one at a time so that the model is never whole in memory."""

import hashlib
import json
import pickle
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from convert.errors import CheckpointError, reading
from convert.network.blocks import Blocks
from runtime.bundle.folder import refuse_lfs_pointer

USUAL_NAMES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]
    blocks: Callable[[], Blocks] | None = None


Tensors = Mapping[str, Stored]


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        refuse_lfs_pointer(path, CheckpointError)
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} should hold a JSON object.")
    return content


def weight_files(folder: Path) -> list[Path]:
    """The files that hold the weights, preferring safetensors as transformers does."""
    for name in USUAL_NAMES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return _shards(index)
    others = _unusual_files(folder)
    if len(others) == 1 and "-of-" not in others[0].name:
        return others
    if others:
        names = ", ".join(path.name for path in others)
        raise CheckpointError(
            f"{folder} has {names}, but no model.safetensors.index.json to say which to read."
        )
    raise CheckpointError(f"{folder} has no weights: expected {' or '.join(USUAL_NAMES)}.")


def has_weights(folder: Path) -> bool:
    return any(folder.glob("pytorch_model*.bin")) or bool(_unusual_files(folder))


def open_tensors(files: list[Path]) -> Tensors:
    tensors: dict[str, Stored] = {}
    for path in files:
        refuse_lfs_pointer(path, CheckpointError)
        with reading(f"{path}, which may be truncated"):
            tensors |= _safetensors(path) if path.suffix == ".safetensors" else _pickled(path)
    return tensors


def in_memory(state: Mapping[str, torch.Tensor]) -> dict[str, Stored]:
    return {name: Stored(tuple(tensor.shape), tensor.detach) for name, tensor in state.items()}


def sha256_of(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def _unusual_files(folder: Path) -> list[Path]:
    """Quantizers name the file after their settings."""
    found = [x for x in folder.glob("*.safetensors") if not x.name.startswith("adapter_")]
    return sorted(found or folder.glob("gptq_model*.bin"))


def _shards(index: Path) -> list[Path]:
    with reading(index):
        names = sorted(set(read_json(index)["weight_map"].values()))
    for name in names:
        if Path(name).name != name or not (index.parent / name).is_file():
            raise CheckpointError(f"{index} lists the shard {name}, which is not in its folder.")
    return [index.parent / name for name in names]


def _safetensors(path: Path) -> dict[str, Stored]:
    with safe_open(path, "pt") as file:
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
    return {name: Stored(shape, partial(_read, path, name)) for name, shape in shapes.items()}


def _read(path: Path, name: str) -> torch.Tensor:
    # A mapping held open would keep every page read so far resident.
    with safe_open(path, "pt") as file:
        tensor: torch.Tensor = file.get_tensor(name)
        return tensor


def _pickled(path: Path) -> dict[str, Stored]:
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{path} is damaged or holds Python objects besides tensors, which Tercet will not "
            "unpickle. Save the model again with save_pretrained."
        ) from None
    return in_memory({name: value for name, value in state.items() if torch.is_tensor(value)})
