"""A transformers tokenizer that runs a checkpoint's SentencePiece model, as version 4 did."""

import json
from pathlib import Path
from typing import Any, Literal

import transformers
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from convert.checkpoint.tensors import read_json
from convert.checkpoint.tokenizers.files import read_settings
from convert.checkpoint.tokenizers.special_templates import special_template_of
from convert.errors import UnsupportedError
from runtime.text.codecs.base import IN_NO_VOCABULARY

_KEPT_SETTINGS = (
    "chat_template",
    "clean_up_tokenization_spaces",
    "split_special_tokens",
    "truncation_side",
)


class PieceTokenizer(transformers.PythonBackend):  # type: ignore[misc]
    def __init__(self, file: Path, rebuilt: Any) -> None:
        """`rebuilt` is version 5's tokenizer, which knows how the model numbers the pieces."""
        settings, proto = read_settings(file.parent), ModelProto.FromString(file.read_bytes())
        added = _added_tokens(file.parent, proto, rebuilt)
        self._ids = _numbered(proto, rebuilt) | {token.content: id for id, token in added.items()}
        self._pieces = {token: piece for piece, token in self._ids.items()}
        self._specials = special_template_of(rebuilt)
        self.sp_model = SentencePieceProcessor(model_proto=proto.SerializeToString())
        self.prefix_space: Literal["always", "first", "never"] = "always"
        if settings.get("legacy") is False and proto.normalizer_spec.add_dummy_prefix:
            self.prefix_space = "never" if settings.get("add_prefix_space") is False else "first"
        proto.normalizer_spec.add_dummy_prefix = False
        self._unprefixed = SentencePieceProcessor(model_proto=proto.SerializeToString())
        self._start = ""
        kept = {name: getattr(rebuilt, name) for name in _KEPT_SETTINGS}
        super().__init__(added_tokens_decoder=added, **rebuilt.special_tokens_map, **kept)
        self.add_tokens([token for token in added.values() if token.special], special_tokens=True)

    @property
    def vocab_size(self) -> int:
        return len(self._pieces)

    def get_vocab(self) -> dict[str, int]:
        return dict(self._ids)

    def build_inputs_with_special_tokens(
        self, ids: list[int], pair: list[int] | None = None
    ) -> list[int]:
        return [*self._specials.before, *ids, *self._specials.after]

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        # Behind a mark, an added token is no piece, and SentencePiece copies it to the text.
        added = self.added_tokens_encoder
        pieces = [IN_NO_VOCABULARY + x.replace("▁", " ") if x in added else x for x in tokens]
        model = self._unprefixed if self.prefix_space == "never" else self.sp_model
        return str(model.decode_pieces(pieces)).replace(IN_NO_VOCABULARY, "")

    def prepare_for_tokenization(self, text: str, **options: Any) -> tuple[str, dict[str, Any]]:
        starts_plainly = text and not text.startswith(tuple(self.added_tokens_encoder))
        self._start = text if starts_plainly and self.prefix_space == "first" else ""
        return text, options

    def _tokenize(self, text: str, **_: Any) -> list[str]:
        is_first, self._start = self._start.startswith(text), ""
        if self.prefix_space == "always" or is_first:
            return list(self.sp_model.encode(text, out_type=str))
        # A model that trims whitespace would lose a leading space, which its prefix restores.
        trims = text[0].isspace() and not self._unprefixed.normalize(text[0])
        return list((self.sp_model if trims else self._unprefixed).encode(text, out_type=str))

    def _convert_token_to_id(self, token: str) -> int:
        return self._ids.get(token, self._ids[str(self.unk_token)])

    def _convert_id_to_token(self, index: int) -> str:
        return self._pieces[index]


def _added_tokens(folder: Path, proto: Any, rebuilt: Any) -> dict[int, Any]:
    """With the ids that the files give them. Version 5 renumbers them to close any gaps."""
    settings, listed = read_settings(folder), folder / "added_tokens.json"
    ids = read_json(listed) if listed.is_file() else {}
    ids |= {x["content"]: int(id) for id, x in settings.get("added_tokens_decoder", {}).items()}
    # SentencePiece finds its user-defined pieces itself, unless the settings name them too.
    named = json.dumps([settings, ids, rebuilt.special_tokens_map])
    user_defined = {x.piece for x in proto.pieces if x.type == x.USER_DEFINED}
    return {
        ids.get(token.content, id): token
        for id, token in rebuilt.added_tokens_decoder.items()
        if token.content not in user_defined or json.dumps(token.content) in named
    }


def _numbered(proto: Any, rebuilt: Any) -> dict[str, int]:
    """Some models, such as mBART and Pegasus, shift the ids of all pieces by one amount."""
    known, added = rebuilt.get_vocab(), rebuilt.added_tokens_encoder
    pieces = {
        x.piece: i for i, x in enumerate(proto.pieces) if x.type not in (x.CONTROL, x.UNKNOWN)
    }
    shifts = {known[x] - index for x, index in pieces.items() if x in known and x not in added}
    if len(shifts) != 1:
        raise UnsupportedError(
            f"{type(rebuilt).__name__} reorders its SentencePiece model's ids. "
            "Save the tokenizer as a tokenizer.json, and name its folder with --tokenizer."
        )
    (shift,) = shifts
    return {piece: index + shift for piece, index in pieces.items()}
