"""`sanitize_control_tokens`: a control token that a user types is read as ordinary text."""

import re
from collections.abc import Callable
from typing import Any

from runtime.core.errors import InputError
from runtime.text.chat.template import literal_text
from runtime.text.codecs.base import any_of
from runtime.text.tokenizer import Tokenizer

# Private-use characters, which carry the user's control tokens through the template.
_OPEN, _CLOSE = "\U000f0000", "\U000f0001"
_MARK = re.compile(f"[{_OPEN}{_CLOSE}]")


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        listed, added = tokenizer.spec.chat_control_tokens, tokenizer.codec.added
        if listed is None:
            listed = [x for x in added if x in literal_text(template) and not x.isspace()]
        self._control = any_of(x for x in added if added[x] in tokenizer.special or x in listed)

    def mark(self, value: Any) -> Any:
        """Plain data, with marks around each control token in its strings."""
        if isinstance(value, str):
            return self._control.sub(rf"{_OPEN}\1{_CLOSE}", unmarked(value))
        if isinstance(value, dict):
            return {key: self.mark(item) for key, item in value.items()}
        return list(map(self.mark, value)) if isinstance(value, list | tuple) else value

    def encode(self, prompt: str) -> list[int]:
        """A mark that the template parted from its token still breaks the text."""
        tokenizer = self._tokenizer
        marked = f"{_OPEN}{any_of(tokenizer.codec.added).pattern}{_CLOSE}|{_MARK.pattern}"
        first, *rest = re.split(marked, prompt)
        ids = tokenizer.encode(first)
        for token, text in zip(rest[::2], rest[1::2], strict=True):
            spelled = self._mid_text(token, tokenizer.codec.encode_plain)
            if token and tokenizer.codec.added[token] in spelled:
                raise InputError(f"A message holds {token!r}, which cannot be read as plain text.")
            ids += spelled + self._mid_text(text, tokenizer.encode)
        return ids

    def _mid_text(self, text: str | None, encode: Callable[[str], list[int]]) -> list[int]:
        """As transformers does, encode after a line break, so that no leading space is added."""
        if not text:
            return []
        lead, ids = self._tokenizer.encode("\n"), encode("\n" + text)
        return ids[len(lead) :] if ids[: len(lead)] == lead else encode(text)


def unmarked(text: str) -> str:
    return _MARK.sub("", text)
