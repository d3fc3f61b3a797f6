"""A tokenizer's files, copied aside with the repairs that transformers 5 needs to read them."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

from convert.checkpoint.config import CONFIG_FILE
from convert.checkpoint.tensors import read_json
from convert.errors import CheckpointError
from runtime.bundle.folder import is_lfs_pointer, refuse_lfs_pointer
from runtime.text.codecs.tokenizer_json import TOKENIZER_FILE

SETTINGS_FILE = "tokenizer_config.json"
_VOCABULARIES = (TOKENIZER_FILE, "*.model", "*.spm", "*vocab*.json", "vocab.txt")
_SETTINGS = (SETTINGS_FILE, "special_tokens_map.json")
# Without one of these, a tokenizer would still load, and be another.
DECISIVE_FILES = (
    *_SETTINGS,
    TOKENIZER_FILE,
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
OTHER_FILES = (*_VOCABULARIES[1:], "merges.txt", "dict.txt")
# Dropout cuts words at random, which is meant for training alone.
_BPE_DROPOUT = re.compile(rb'"dropout":\s*0\.\d+')


def vocabulary_files(folder: Path) -> list[str]:
    return [path.name for pattern in _VOCABULARIES for path in folder.glob(pattern)]


def has_tokenizer(folder: Path) -> bool:
    """ByT5's has settings and no vocabulary."""
    return bool(vocabulary_files(folder)) or (folder / SETTINGS_FILE).is_file()


def read_settings(folder: Path) -> dict[str, Any]:
    paths = [folder / name for name in reversed(_SETTINGS) if (folder / name).is_file()]
    return {name: value for path in paths for name, value in read_json(path).items()}


def was_rebuilt_in_training(folder: Path) -> bool:
    """Whether the model was trained with the tokenizer that version 5 rebuilds from these files."""
    settings = read_settings(folder)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        return False  # the class that rebuilds nothing, though `AutoTokenizer` may overrule it
    if (folder / CONFIG_FILE).is_file():
        major = str(read_json(folder / CONFIG_FILE).get("transformers_version")).split(".")[0]
        return major.isdigit() and int(major) >= 5
    return "backend" in settings  # a key that version 4 never wrote


def copy_repaired(folder: Path, copy: Path) -> None:
    for path in (path for pattern in DECISIVE_FILES + OTHER_FILES for path in folder.glob(pattern)):
        is_spare = path.suffix == ".model" and (folder / TOKENIZER_FILE).is_file()
        if is_spare and is_lfs_pointer(path):
            continue
        refuse_lfs_pointer(path, CheckpointError)
        data = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        if path.name in _SETTINGS:
            data = json.dumps(_with_typed_tokens(read_json(path))).encode()
        elif path.name == TOKENIZER_FILE:
            data = _BPE_DROPOUT.sub(b'"dropout": null', data, count=1)
        target = copy / path.relative_to(folder)
        target.parent.mkdir(exist_ok=True)
        target.write_bytes(data)


def _with_typed_tokens(settings: dict[str, Any]) -> dict[str, Any]:
    """Old files list special tokens as plain dictionaries, which version 5 rejects."""
    if isinstance(tokens := settings.get("additional_special_tokens"), list):
        settings["additional_special_tokens"] = [
            token | {"__type": "AddedToken", "special": True} if isinstance(token, dict) else token
            for token in tokens
        ]
    return settings
