"""The three ways in which a bundle spells text: `tokenizers`, SentencePiece and raw bytes."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Protocol

import msgspec
import tokenizers

TOKENIZER_FILE = "tokenizer.json"
VOCABULARY_FILE = "vocabulary.json"
SOURCE_PIECES_FILE = "source.spm"
TARGET_PIECES_FILE = "target.spm"

BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
BYTE_OFFSET = 3  # ByT5 puts pad, end and unknown before the bytes

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
# Byte-level BPE writes printable bytes as themselves, and the others as U+0100 onwards.
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(_OTHERS)
}


class AddedToken(msgspec.Struct):
    id: int
    lstrip: bool = False
    rstrip: bool = False


class Vocabulary(msgspec.Struct):
    """The ids of a tokenizer that transformers implements in Python."""

    added: dict[str, AddedToken]
    source: dict[str, int] = {}
    target: dict[str, int] | None = None  # None if it is the source's
    unknown: str = "<unk>"
    reads_tags: bool = False  # a leading >>pt<< is one token


class Codec(Protocol):
    def encode(self, text: str, as_target: bool) -> list[int]:
        """With no special tokens added."""

    def decode(self, ids: Sequence[int]) -> str:
        """Ids that the tokenizer lacks are left out."""

    def piece(self, token: int) -> str | None:
        """A token as the vocabulary writes it."""

    def raw_bytes(self, token: int) -> bytes | None:
        """The bytes of a token, where the vocabulary is one of bytes."""


class TokenizersCodec:
    def __init__(self, file: Callable[[str], Path]) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_file(str(file(TOKENIZER_FILE)))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    def encode(self, text: str, as_target: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))

    def piece(self, token: int) -> str | None:
        piece: str | None = self._tokenizer.id_to_token(token)
        return piece

    def raw_bytes(self, token: int) -> bytes | None:
        piece = self.piece(token) or ""
        if self._byte_level and all(character in _BYTE_OF_CHARACTER for character in piece):
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
        return _fallback_byte(piece)

    @cached_property
    def _byte_level(self) -> bool:
        return "ByteLevel" in repr(self._tokenizer.decoder)


class _SplittingCodec:
    """Cuts text at the added tokens, and leaves what lies between them to `_encode_plain`."""

    def __init__(self, file: Callable[[str], Path]) -> None:
        self._vocabulary = msgspec.json.decode(file(VOCABULARY_FILE).read_bytes(), type=Vocabulary)
        added = self._vocabulary.added
        self._added_pieces = {token.id: piece for piece, token in added.items()}
        longest_first = sorted(added, key=len, reverse=True)
        self._added_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def encode(self, text: str, as_target: bool) -> list[int]:
        parts = self._added_pattern.split(text)
        tokens = [self._vocabulary.added[piece] for piece in parts[1::2]]
        ids: list[int] = []
        for before, plain, after in zip([None, *tokens], parts[::2], [*tokens, None], strict=True):
            plain = plain.lstrip() if before and before.rstrip else plain
            plain = plain.rstrip() if after and after.lstrip else plain
            ids += self._encode_plain(plain, as_target) + ([after.id] if after else [])
        return ids

    def _encode_plain(self, text: str, as_target: bool) -> list[int]:
        raise NotImplementedError


class SentencePieceCodec(_SplittingCodec):
    """SentencePiece cuts the text, and a separate vocabulary numbers the pieces."""

    def __init__(self, file: Callable[[str], Path]) -> None:
        from sentencepiece import SentencePieceProcessor

        super().__init__(file)
        self._source, self._target = (
            SentencePieceProcessor(model_proto=file(name).read_bytes())
            for name in (SOURCE_PIECES_FILE, TARGET_PIECES_FILE)
        )
        self._target_ids = self._vocabulary.target or self._vocabulary.source
        self._pieces = {token: piece for piece, token in self._target_ids.items()}
        self._pieces |= self._added_pieces

    def _encode_plain(self, text: str, as_target: bool) -> list[int]:
        pieces = []
        if self._vocabulary.reads_tags and text.startswith(">>") and "<<" in text:
            tag, _, text = text.partition("<<")
            pieces.append(tag + "<<")
        pieces += (self._target if as_target else self._source).encode(text, out_type=str)
        ids = self._target_ids if as_target else self._vocabulary.source
        return [ids.get(piece, ids[self._vocabulary.unknown]) for piece in pieces]

    def decode(self, ids: Sequence[int]) -> str:
        pieces = [self._pieces[token] for token in ids if token in self._pieces]
        model = self._source if self._vocabulary.target is None else self._target
        return str(model.decode_pieces(pieces)).replace("▁", " ").strip() if pieces else ""

    def piece(self, token: int) -> str | None:
        return self._pieces.get(token)

    def raw_bytes(self, token: int) -> bytes | None:
        piece = self._pieces.get(token, "")
        return _fallback_byte(piece) or piece.replace("▁", " ").encode()


class ByteCodec(_SplittingCodec):
    def _encode_plain(self, text: str, as_target: bool) -> list[int]:
        return [byte + BYTE_OFFSET for byte in text.encode()]

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self.raw_bytes(token) for token in ids).decode(errors="ignore")

    def piece(self, token: int) -> str | None:
        if token in self._added_pieces:
            return self._added_pieces[token]
        return f"<0x{token - BYTE_OFFSET:02X}>" if 0 <= token - BYTE_OFFSET < 256 else None

    def raw_bytes(self, token: int) -> bytes:
        piece = self.piece(token) or ""
        return _fallback_byte(piece) or piece.encode()


def _fallback_byte(piece: str) -> bytes | None:
    match = BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(match[1]) if match else None


CODECS: dict[str, Callable[[Callable[[str], Path]], Codec]] = {
    "tokenizers": TokenizersCodec,
    "sentencepiece": SentencePieceCodec,
    "bytes": ByteCodec,
}
