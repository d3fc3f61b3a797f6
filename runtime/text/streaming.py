"""Turning tokens into text as they arrive."""

from collections.abc import Sequence

from runtime.text.codecs import BYTE_PIECE
from runtime.text.tokenizer import CONTEXT_TOKENS, TIDIED, Tokenizer


class TextStream:
    """Gives out only text that later tokens cannot change, so the pieces add up to `decode`."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._context = list(context[-CONTEXT_TOKENS:])
        self._pending: list[int] = []
        self._untidied = ""

    def push(self, token: int) -> str:
        tokenizer = self._tokenizer
        piece = tokenizer.codec.piece(token)
        if piece is None or token in tokenizer.skipped:
            return ""
        self._pending.append(token)
        # A run of fallback bytes is decoded as one, so a later byte can still spoil it.
        if tokenizer.spec.kind != "bytes" and BYTE_PIECE.fullmatch(piece):
            return ""
        text = tokenizer.decode_untidied(self._pending, self._context)
        if not text or text.endswith("\ufffd"):
            return ""
        self._context = (self._context + self._pending)[-CONTEXT_TOKENS:]
        self._pending = []
        self._untidied += text
        settled = self._settled()
        text, self._untidied = self._untidied[:settled], self._untidied[settled:]
        return tokenizer.tidy(text)

    def finish(self) -> str:
        rest = self._tokenizer.decode_untidied(self._pending, self._context)
        return self._tokenizer.tidy(self._untidied + rest)

    def _settled(self) -> int:
        """How much of the text is safe from being closed up with what follows."""
        text = self._untidied
        if not self._tokenizer.spec.tidy_spaces:
            return len(text)
        space = text.find(" ", len(text.rstrip(_INSIDE_TIDIED)))
        return len(text) if space < 0 else space


_INSIDE_TIDIED = "".join({character for loose in TIDIED for character in loose[:-1]})
