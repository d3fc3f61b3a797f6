"""Codecs that need no library: ByT5's bytes, and plain ids."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from runtime.core.errors import InputError
from runtime.text.codecs.base import REPLACEMENT, fallback_byte
from runtime.text.codecs.vocabulary import SplittingCodec

BYTE_OFFSET = 3  # ByT5 puts pad, end and unknown before the bytes


class ByteCodec(SplittingCodec):
    def _encode_part(self, text: str, as_target: bool, is_first: bool) -> list[int]:
        return [byte + BYTE_OFFSET for byte in text.encode()]

    def unknown(self, text: str, ids: Sequence[int], as_target: bool) -> list[str]:
        return []

    def decode(self, ids: Sequence[int], errors: str = "replace") -> str:
        return b"".join(self.raw_bytes(token) for token in ids).decode(errors=errors)

    def piece(self, token: int) -> str | None:
        if token in self._added_pieces:
            return self._added_pieces[token]
        return f"<0x{token - BYTE_OFFSET:02X}>" if 0 <= token - BYTE_OFFSET < 256 else None

    def raw_bytes(self, token: int) -> bytes:
        piece = self.piece(token) or REPLACEMENT
        return fallback_byte(piece) or piece.encode()


class IdCodec:
    """For a model with no tokenizer. It reads no text, and writes each id as a number."""

    def __init__(self, file: Callable[[str], Path]) -> None:
        self.added: Mapping[str, int] = {}

    def encode(self, text: str, as_target: bool = False) -> NoReturn:
        raise InputError(
            "This bundle has no tokenizer, so it takes token ids and not text. "
            "To give it text, convert again with --tokenizer."
        )

    encode_plain = encode

    def unknown(self, text: str, ids: Sequence[int], as_target: bool) -> list[str]:
        return []

    def decode(self, ids: Sequence[int], errors: str = "replace") -> str:
        return " ".join(map(str, ids))

    def piece(self, token: int) -> str:
        return str(token)

    def raw_bytes(self, token: int) -> bytes:
        return f" {token}".encode()
