"""Turning tokens into text as they arrive."""

from collections.abc import Sequence

from runtime.core.options import Options
from runtime.text.codecs.base import BYTE_PIECE, REPLACEMENT, UNKNOWN
from runtime.text.tokenizer import CONTEXT_TOKENS, DEFAULTS, TIDIED, Tokenizer


class TextStream:
    """Gives out only text that later tokens cannot change, so the pieces add up to `decode`."""

    def __init__(
        self, tokenizer: Tokenizer, context: Sequence[int], options: Options = DEFAULTS
    ) -> None:
        self._tokenizer = tokenizer
        self._options = options
        self._context = tokenizer.shown(context[-CONTEXT_TOKENS:], options)
        self._pending: list[int] = []
        self._untidied = ""

    def push(self, token: int) -> str:
        tokenizer = self._tokenizer
        if not (shown := tokenizer.shown([token], self._options)):
            return ""
        self._pending += shown
        # A run of fallback bytes is decoded as one, so a later byte can still spoil it.
        is_byte = BYTE_PIECE.fullmatch(tokenizer.codec.piece(token) or "")
        if is_byte and tokenizer.spec.kind != "bytes":
            return ""
        text = tokenizer.decode_shown(self._pending, self._context, self._options)
        if not text or (text.endswith(REPLACEMENT) and shown != [UNKNOWN]):
            return ""  # the next token may finish the character
        self._context = (self._context + self._pending)[-CONTEXT_TOKENS:]
        self._pending = []
        self._untidied += text
        settled = self._settled()
        text, self._untidied = self._untidied[:settled], self._untidied[settled:]
        return tokenizer.tidy(text)

    def finish(self) -> str:
        rest = self._tokenizer.decode_shown(self._pending, self._context, self._options)
        return self._tokenizer.tidy(self._untidied + rest)

    def _settled(self) -> int:
        """How much of the text is safe from being closed up with what follows."""
        text = self._untidied
        if not self._tokenizer.spec.tidy_spaces:
            return len(text)
        space = text.find(" ", len(text.rstrip(_INSIDE_TIDIED)))
        return len(text) if space < 0 else space


_INSIDE_TIDIED = "".join({character for loose in TIDIED for character in loose[:-1]})
