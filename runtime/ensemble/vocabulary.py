"""Comparing tokens across vocabularies, by the bytes that they stand for."""

import codecs
from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache

from runtime.text.codecs.base import BYTE_PIECE
from runtime.text.tokenizer import Tokenizer

# Special tokens stand for no text, so their keys begin with two bytes that text never holds.
_SPECIAL = b"\xff\xfe"
END = _SPECIAL


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int, ends: Collection[int]) -> None:
        self.tokenizer = tokenizer
        self.size = size
        self.ends = list(ends)
        self.spell = lru_cache(maxsize=1 << 14)(self._spell)

    @cached_property
    def pieces(self) -> list[str | None]:
        """Up to the last real token: rows that only pad the embeddings do not count."""
        pieces = [self.tokenizer.codec.piece(token) for token in range(self.size)]
        while pieces and pieces[-1] is None:
            pieces.pop()
        return pieces

    def key(self, token: int) -> bytes:
        if token in self.ends:
            return END
        if token in self.tokenizer.special or self.tokenizer.codec.piece(token) is None:
            return _SPECIAL + (self.tokenizer.codec.piece(token) or f"{id(self)} {token}").encode()
        return self.tokenizer.spelling(token)

    @cached_property
    def ids(self) -> dict[bytes, int]:
        """Where a byte is also an ordinary token, the ordinary one."""
        tokens = [token for token, piece in enumerate(self.pieces) if piece is not None]
        tokens.sort(key=lambda token: bool(BYTE_PIECE.fullmatch(self.pieces[token] or "")))
        found = {self.key(token): token for token in reversed(tokens)}
        return found | {END: self.ends[0]} if self.ends else found

    def text_of(self, tokens: Sequence[int]) -> bytes:
        keys = map(self.key, tokens)
        return b"".join(key for key in keys if not key.startswith(_SPECIAL))

    def retell(self, text: bytes, at_start: bool) -> list[int]:
        """A whole output in these tokens. `at_start`: no prompt comes before it."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        whole = decoder.decode(text)
        unfinished = decoder.getstate()[0]
        if at_start:
            tokens = self._exact(whole.encode()) if whole.startswith(" ") else None
        else:
            tokens = self._exact(whole.encode())
        # A tokenizer that normalises, as T5's does line breaks, reads the text in its own way.
        tokens = self._encode(whole) if tokens is None else tokens
        return tokens + (self._longest_first(unfinished) or [])

    def _spell(self, key: bytes) -> tuple[int, ...]:
        """The tokens that make exactly this key in the middle of a text; none if there are none."""
        if key in self.ids:
            return (self.ids[key],)
        if key.startswith(_SPECIAL):
            return ()
        return tuple(self._exact(key) or self._longest_first(key) or ())

    def _exact(self, text: bytes) -> list[int] | None:
        """The tokenizer's own ids, with no space lost or added at the start."""
        string = text.decode(errors="replace")
        for lead, rest in (("", string), ("", string.removeprefix(" ")), ("\n", string)):
            tokens = self._encode(lead + rest)[len(self._encode(lead)) :]
            if self.text_of(tokens) == text:
                return tokens
        return None

    def _encode(self, text: str) -> list[int]:
        return [token for token in self.tokenizer.encode(text, as_target=True) if token < self.size]

    def _longest_first(self, text: bytes) -> list[int] | None:
        tokens = []
        while text:
            size = next((n for n in range(len(text), 0, -1) if text[:n] in self.ids), 0)
            if not size:
                return None
            tokens.append(self.ids[text[:size]])
            text = text[size:]
        return tokens
