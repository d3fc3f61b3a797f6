"""A folder that Optimum exported, described as if it were a bundle."""

from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from runtime.bundle.folder import Bundle
from runtime.bundle.manifest import FORMAT_VERSION, MANIFEST, FileRecord, Manifest, Network, Source
from runtime.bundle.ports import standard_files
from runtime.core.errors import BundleError, brief
from runtime.core.options import checkpoint_defaults
from runtime.text.codecs.tokenizer_json import TOKENIZER_FILE
from runtime.text.spec import TokenizerSpec
from runtime.text.tokenizer import find_special_template
from runtime.version import __version__

_MERGED = "decoder_model_merged.onnx"


class OptimumFolder(Bundle):
    """It records no hashes, and may be a hub snapshot whose files are links."""

    def file(self, name: str) -> Path:
        return self.folder / name

    def altered_files(self) -> list[str]:
        return []


def open_bundle(path: Any) -> Bundle:
    """A bundle, or a folder from Optimum."""
    folder = Path(path).expanduser()
    looks_exported = (folder / "config.json").is_file() and any(folder.glob("*.onnx"))
    if (folder / MANIFEST).exists() or not looks_exported:
        return Bundle.open(folder)
    try:
        return OptimumFolder(folder.resolve(), _describe(folder))
    except BundleError:
        raise
    except Exception as error:  # a missing key or file, or one that a library rejects
        raise BundleError(f"Cannot read {folder} as Optimum's export: {brief(error)}") from error


def _describe(folder: Path) -> Manifest:
    config = _json(folder / "config.json")
    if config.get("model_type") == "whisper":
        raise BundleError(f"{folder} is Optimum's Whisper. Run `tercet convert` on the original.")
    has_encoder = bool(config.get("is_encoder_decoder"))
    graphs = _graphs(folder, has_encoder)
    positions = config.get("max_position_embeddings") or config.get("n_positions")
    size = config["vocab_size"]
    return Manifest(
        format_version=FORMAT_VERSION,
        tercet_version=__version__,
        source=Source(name="", is_folder=False, model_type=config["model_type"], sha256=""),
        format="onnx",
        layout="standard",
        precision="fp32",
        graphs={"cpu": graphs},
        files={
            path.name: FileRecord(size=path.stat().st_size, xxh3="") for path in folder.iterdir()
        },
        network=Network(
            vocab_size=config.get("decoder_vocab_size") or size,
            source_vocab_size=size if has_encoder else None,
            source_positions=positions
            if has_encoder and "t5" not in config["model_type"]
            else None,
            target_positions=positions if "t5" not in config["model_type"] else None,
            one_token_steps=has_encoder,
        ),
        tokenizer=_tokenizer(folder),
        generation=checkpoint_defaults(_json(folder / "generation_config.json") or config),
    )


def _graphs(folder: Path, has_encoder: bool) -> dict[str, str]:
    graphs = standard_files(has_encoder)
    if not all((folder / name).is_file() for name in graphs.values()):
        either = _MERGED if has_encoder else graphs["decoder_with_past"]
        graphs |= {"decoder_init": either, "decoder_with_past": either}
    for name in graphs.values():
        if not (folder / name).is_file():
            raise BundleError(
                f"{folder} has no {MANIFEST}, and lacks the {name} of an Optimum export with a "
                "cache. Export with a `-with-past` task, or run `tercet convert` on the original."
            )
    return graphs


def _tokenizer(folder: Path) -> TokenizerSpec:
    if not (folder / TOKENIZER_FILE).is_file():
        raise BundleError(
            f"{folder} has no {TOKENIZER_FILE}. Run `tercet convert` on the original."
        )
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / TOKENIZER_FILE))
    tokenizer.no_padding()
    settings, template = _json(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
    specials = find_special_template(
        lambda text, with_specials: tokenizer.encode(text, add_special_tokens=with_specials).ids
    )
    special = {
        role: token["content"] if isinstance(token, dict) else token
        for role, token in settings.items()
        if role.endswith("_token") and isinstance(token, dict | str)
    }
    chat = (
        template.read_text(encoding="utf-8")
        if template.is_file()
        else settings.get("chat_template")
    )
    is_bpe = isinstance(tokenizer.model, tokenizers.models.BPE)
    return TokenizerSpec(
        kind="tokenizers",
        source_template=specials,
        target_template=specials,
        special_tokens=special,
        skipped_ids=[
            id for id, token in tokenizer.get_added_tokens_decoder().items() if token.special
        ],
        tidy_spaces=bool(settings.get("clean_up_tokenization_spaces")) and not is_bpe,
        chat_template=chat if isinstance(chat, str) else None,
        sanitize_control_tokens=bool(settings.get("sanitize_control_tokens")),
        chat_control_tokens=settings.get("chat_control_tokens"),
    )


def _json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict[str, Any])
