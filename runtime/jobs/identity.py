"""The hashes that tell one job from another. Progress files hold them, so they must not change."""

from collections.abc import Mapping, Sequence
from dataclasses import make_dataclass
from typing import Any

import msgspec
import xxhash
from msgspec.structs import astuple

from runtime.bundle.folder import describe_file
from runtime.bundle.manifest import Manifest
from runtime.jobs.formats import FileFormat
from runtime.jobs.input import InputFile
from runtime.text.spec import SpecialTemplate, TokenizerSpec

# The hashes are of reprs, with the names that the manifest's JSON and version 0.1.0 use.
_FIELDS = TokenizerSpec.__struct_encode_fields__
_FORMAT_1_FIELDS = _FIELDS[: _FIELDS.index("languages") + 1]
_Frame = make_dataclass("Frame", SpecialTemplate.__struct_fields__)


def job_identity(
    source: InputFile,
    kind: FileFormat,
    output_field: str,
    options: Mapping[str, Any],
    models: Sequence[object],
) -> dict[str, str]:
    settings = (sorted(options.items()), kind, source.field, output_field, source.encoding)
    return {
        "input": describe_file(source.path).xxh3 if source.path and source.size is not None else "",
        "bundle": _hash(models),
        "set of options": _hash(settings),
    }


def settings_hash(models: Sequence[object], options: Mapping[str, Any], format: str) -> str:
    """For a transcript. It leaves out the option that changes only the speed."""
    return _hash((models, sorted(x for x in options.items() if x[0] != "batch_size"), format))


def bundle_identity(manifest: Manifest) -> object:
    """A later field counts only where it is set, so that an older bundle keeps its hash."""
    fields = {
        name: _Frame(*astuple(value)) if isinstance(value, SpecialTemplate) else value
        for name, value in zip(_FIELDS, astuple(manifest.tokenizer), strict=True)
        if name in _FORMAT_1_FIELDS or value
    }
    tokenizer = make_dataclass("TokenizerSpec", fields)(**fields)
    speech = [msgspec.to_builtins(manifest.speech)] if manifest.speech else []
    return manifest.files, manifest.generation, tokenizer, *speech


def _hash(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())
