"""A bundle's tokenizer."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from runtime.bundle import Frame, TokenizerSpec
from runtime.errors import BundleError, InputError, TercetError, brief
from runtime.text.codecs import CODECS

# What transformers' `clean_up_tokenization_spaces` closes up, in its order.
TIDIED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
CONTEXT_TOKENS = 8  # more than any decoder looks back


class Tokenizer:
    def __init__(self, spec: TokenizerSpec, file: Callable[[str], Path]) -> None:
        self.spec = spec
        self.skipped = frozenset(spec.skipped_ids)
        self._spellings: dict[int, bytes] = {}
        try:
            self.codec = CODECS[spec.kind](file)
        except TercetError:
            raise
        except Exception as error:  # `tokenizers` raises nothing more specific
            raise BundleError(f"The bundle's tokenizer does not load: {brief(error)}") from error

    def encode(self, text: str, as_target: bool = False) -> list[int]:
        """The ids of `text`, with no special tokens added."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"The text is not valid Unicode: character {error.start} is a lone surrogate."
            ) from None
        return self.codec.encode(text, as_target)

    def decode(self, ids: Sequence[int], context: Sequence[int] = ()) -> str:
        """The text of `ids` without special tokens, spaced as it would be after `context`."""
        return self.tidy(self.decode_untidied(ids, context))

    def decode_untidied(self, ids: Sequence[int], context: Sequence[int]) -> str:
        lead = [token for token in context[-CONTEXT_TOKENS:] if token not in self.skipped]
        while lead and self.continues_character(lead[0]):
            del lead[0]
        kept = [token for token in ids if token not in self.skipped]
        if lead:
            before, whole = self.codec.decode(lead), self.codec.decode(lead + kept)
            if whole.startswith(before):
                return whole[len(before) :]
        return self.codec.decode(kept)

    def tidy(self, text: str) -> str:
        if self.spec.tidy_spaces:
            for loose in TIDIED:
                text = text.replace(loose, loose.strip())
        return text

    def spelling(self, token: int) -> bytes:
        """The bytes that a token adds in the middle of a text."""
        if token not in self._spellings:
            spelling = self.codec.raw_bytes(token)
            if spelling is None:
                # Decoders treat a text's first token differently, so put a word before it.
                word, text = self._word
                spelling = self.codec.decode([*word, token])[len(text) :].encode()
            self._spellings[token] = spelling
        return self._spellings[token]

    def continues_character(self, token: int) -> bool:
        raw = self.codec.raw_bytes(token)
        return bool(raw and raw[0] & 0xC0 == 0x80)

    @cached_property
    def _word(self) -> tuple[list[int], str]:
        ids = self.encode("a", as_target=True)
        return ids, self.codec.decode(ids)


def find_frame(encode: Callable[[str, bool], list[int]]) -> Frame:
    """Find the special tokens by seeing where `encode(text, with special tokens)` puts them."""
    bare, framed = encode("a b", False), encode("a b", True)
    for start in range(len(framed) - len(bare) + 1):
        if framed[start : start + len(bare)] == bare:
            return Frame(before=framed[:start], after=framed[start + len(bare) :])
    raise TercetError("Tercet lacks tokenizers that put special tokens inside the text.")
