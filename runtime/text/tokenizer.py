"""A bundle's tokenizer."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from runtime.core.errors import BundleError, InputError, TercetError, brief
from runtime.core.options import Options
from runtime.text.codecs import CODECS
from runtime.text.codecs.base import UNKNOWN
from runtime.text.spec import SpecialTemplate, TokenizerSpec
from runtime.text.structural_tokens import StructuralTokens

# What transformers' `clean_up_tokenization_spaces` closes up, in its order.
TIDIED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
CONTEXT_TOKENS = 8  # more than any decoder looks back
DEFAULTS = Options()

_CHUNK_CHARACTERS = 4096
_TOKENS_FROM_A_CUT = 200  # more than cutting a word or a special token in two can add


class Tokenizer:
    def __init__(self, spec: TokenizerSpec, file: Callable[[str], Path]) -> None:
        self.spec = spec
        self.special = frozenset(spec.skipped_ids)
        self._spellings: dict[int, bytes] = {}
        try:
            self.codec = CODECS[spec.kind](file)
        except TercetError:
            raise
        except Exception as error:  # `tokenizers` raises nothing more specific
            raise BundleError(f"The bundle's tokenizer does not load: {brief(error)}") from error
        self.structural = StructuralTokens(spec, self.codec)

    def encode(self, text: str, as_target: bool = False) -> list[int]:
        """The ids of `text`, with no special tokens added."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"The text is not valid Unicode: character {error.start} is a lone surrogate."
            ) from None
        return self.codec.encode(text, as_target)

    def characters_past(
        self, text: str, limit: int, from_end: bool = False, as_target: bool = False
    ) -> int | None:
        """How many of a text's characters surely hold over `limit` tokens, or None if all may fit.

        It tokenizes small chunks, so that a huge text takes little memory and blocks no thread.
        """
        count = 0
        for end in range(_CHUNK_CHARACTERS, len(text), _CHUNK_CHARACTERS):
            start = len(text) - end if from_end else end - _CHUNK_CHARACTERS
            with suppress(InputError):  # which is raised for the whole text, if that is read
                ids = self.encode(text[start : start + _CHUNK_CHARACTERS], as_target)
                count += max(0, len(ids) - _TOKENS_FROM_A_CUT)
            if count > limit:
                return end
        return None

    def unknown_characters(self, stretches: Sequence[str]) -> str:
        """The characters that the vocabulary lacks, in stretches that it could not spell."""
        found = dict.fromkeys("".join(stretches))
        # WordPiece gives up on a whole word, though it may lack only one of its letters.
        lacking = [x for x in found if self.codec.unknown(x, self.encode(x), as_target=False)]
        return "".join(lacking or found)

    def decode(
        self, ids: Sequence[int], context: Sequence[int] = (), options: Options = DEFAULTS
    ) -> str:
        """The text of `ids`, spaced as it would be after `context`."""
        shown, lead = self.shown(ids, options), self.shown(context[-CONTEXT_TOKENS:], options)
        return self.tidy(self.decode_shown(shown, lead, options))

    def shown(self, ids: Sequence[int], options: Options) -> list[int]:
        """The ids that appear in decoded text, by `options.skip_special_tokens`."""
        piece, skips = self.codec.piece, options.skip_special_tokens
        if skips is not None:
            return [x for x in ids if piece(x) is not None and not (skips and x in self.special)]
        kept = [x for x in ids if not (x in self.special and self.structural.hides(x, options))]
        return [UNKNOWN if x == self.structural.unknown_id or piece(x) is None else x for x in kept]

    def decode_shown(self, ids: list[int], context: list[int], options: Options) -> str:
        """The untidied text of ids that `shown` gave."""
        # transformers drops bytes that make no character.
        errors = "replace" if options.skip_special_tokens is None else "ignore"
        while context and self.continues_character(context[0]):
            context = context[1:]
        if context:
            before, whole = (self.codec.decode(x, errors) for x in (context, context + ids))
            if whole.startswith(before):
                return whole[len(before) :]
        return self.codec.decode(ids, errors)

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


def find_special_template(
    encode: Callable[[str, bool], list[int]], text: str = "a b"
) -> SpecialTemplate:
    """Find the special tokens by seeing where `encode(text, with special tokens)` puts them."""
    bare, with_specials = encode(text, False), encode(text, True)
    for start in range(len(with_specials) - len(bare) + 1):
        if bare and with_specials[start : start + len(bare)] == bare:
            return SpecialTemplate(
                before=with_specials[:start], after=with_specials[start + len(bare) :]
            )
    raise TercetError("Tercet cannot tell where the tokenizer puts its special tokens.")
