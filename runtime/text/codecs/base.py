"""What a codec does, and what codecs share."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
UNKNOWN = -1  # in place of an id, this decodes to the replacement character
REPLACEMENT = "\ufffd"
IN_NO_VOCABULARY = "\U0010fffd"  # the last private-use character


class Codec(Protocol):
    @property
    def added(self) -> Mapping[str, int]:
        """The tokens that are matched in a text before the rest of it is tokenized."""

    def encode(self, text: str, as_target: bool) -> list[int]:
        """With no special tokens added."""

    def encode_plain(self, text: str) -> list[int]:
        """With added tokens read as ordinary text."""

    def unknown(self, text: str, ids: Sequence[int], as_target: bool) -> list[str]:
        """The stretches of `text` that its `ids` fail to spell, one for each token."""

    def decode(self, ids: Sequence[int], errors: str = "replace") -> str:
        """`errors` is for a vocabulary of raw bytes, and means what it does to `bytes.decode`."""

    def piece(self, token: int) -> str | None:
        """A token as the vocabulary writes it."""

    def raw_bytes(self, token: int) -> bytes | None:
        """The bytes of a token, where the vocabulary is one of bytes."""


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern with one group, which matches the longest of the tokens."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def fallback_byte(piece: str) -> bytes | None:
    match = BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(match[1]) if match else None
