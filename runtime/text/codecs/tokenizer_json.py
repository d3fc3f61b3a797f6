"""A tokenizer.json, run by the `tokenizers` library."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import tokenizers

from runtime.core.errors import InputError, brief
from runtime.text.codecs.base import IN_NO_VOCABULARY, REPLACEMENT, UNKNOWN, any_of, fallback_byte

TOKENIZER_FILE = "tokenizer.json"

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
# Byte-level BPE writes printable bytes as themselves, and the others as U+0100 onwards.
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(_OTHERS)
}


class TokenizersCodec:
    def __init__(self, file: Callable[[str], Path]) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_file(str(file(TOKENIZER_FILE)))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._kept_characters: set[str] = set()
        # The library does not expose every model's unknown token, so see what the model does.
        try:
            fallback = [token.id for token in self._tokenizer.model.tokenize(IN_NO_VOCABULARY)]
        except Exception:  # it has no unknown token, and refuses such text
            fallback = None
        self._drops_unknown = fallback == []
        self._unknown_id = fallback[0] if fallback and len(fallback) == 1 else None

    @cached_property
    def added(self) -> Mapping[str, int]:
        return {x.content: id for id, x in self._tokenizer.get_added_tokens_decoder().items()}

    def encode(self, text: str, as_target: bool) -> list[int]:
        try:
            return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
        except Exception as error:  # `tokenizers` raises nothing more specific
            raise InputError(f"The tokenizer cannot read the text: {brief(error)}") from error

    def encode_plain(self, text: str) -> list[int]:
        return [token.id for x in self._words(text) for token in self._tokenizer.model.tokenize(x)]

    def unknown(self, text: str, ids: Sequence[int], as_target: bool) -> list[str]:
        if self._drops_unknown:
            return self._dropped(text)
        if self._unknown_id is None or self._unknown_id not in ids:
            return []
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        found = [text[start:end] for token, (start, end) in spans if token == self._unknown_id]
        return [span for span in found if span.strip() != self.piece(self._unknown_id)]

    def decode(self, ids: Sequence[int], errors: str = "replace") -> str:
        if UNKNOWN not in ids:
            return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))
        pieces = [REPLACEMENT if token == UNKNOWN else self.piece(token) or "" for token in ids]
        decoder = self._tokenizer.decoder
        return " ".join(pieces) if decoder is None else str(decoder.decode(pieces))

    def piece(self, token: int) -> str | None:
        piece: str | None = None if token == UNKNOWN else self._tokenizer.id_to_token(token)
        return piece

    def raw_bytes(self, token: int) -> bytes | None:
        piece = self.piece(token) or ""
        if self._byte_level and all(character in _BYTE_OF_CHARACTER for character in piece):
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
        return fallback_byte(piece)

    @cached_property
    def _byte_level(self) -> bool:
        return "ByteLevel" in repr(self._tokenizer.decoder)

    def _words(self, text: str) -> list[str]:
        """What the model is given, after the normalizer and the pre-tokenizer."""
        normalizer, splitter = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        text = text if normalizer is None else normalizer.normalize_str(text)
        return [text] if splitter is None else [word for word, _ in splitter.pre_tokenize_str(text)]

    def _dropped(self, text: str) -> list[str]:
        """A BPE model with no unknown token leaves out the characters that it lacks."""
        new, tokenize = set(text) - self._kept_characters, self._tokenizer.model.tokenize
        lost = {x for x in new if not all(map(tokenize, "".join(self._words(x))))}
        self._kept_characters.update(new - lost)
        if not lost:
            return []
        plain = "".join(any_of(self.added).split(text)[::2])
        return [character for character in plain if character in lost]
