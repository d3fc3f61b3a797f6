"""Grouping timed tokens into words, with each mark of punctuation kept on its word."""

import string
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from runtime.tasks.transcription.transcript import Word
from runtime.text.tokenizer import Tokenizer

_UNSPACED = ("zh", "yue", "ja", "th", "lo", "my")  # in these, each token counts as a word
_OPENING = frozenset("\"'“¡¿([{-")
_CLOSING = frozenset("\"'.。,，!！?？:：”)]}、")


class TimedToken(NamedTuple):
    token: int
    start: float
    end: float


def words_of(tokens: Iterable[TimedToken], tokenizer: Tokenizer, language: str) -> list[Word]:
    def is_inside_a_word(_: Word, piece: Word) -> bool:
        is_mark = piece.text.strip() in string.punctuation
        return not (language in _UNSPACED or piece.text.startswith(" ") or is_mark)

    def follows_an_opening(before: Word, _: Word) -> bool:
        return all(x in _OPENING for x in before.text.split(" ")[1:] or [""])

    def is_closing(before: Word, word: Word) -> bool:
        return word.text in _CLOSING and not before.text.endswith(" ")

    words = list(_whole_characters(tokens, tokenizer))
    for belongs in (is_inside_a_word, follows_an_opening, is_closing):
        apart, words = words, []
        for word in apart:
            if words and belongs(words[-1], word):
                words[-1] = Word(words[-1].start, word.end, words[-1].text + word.text)
            else:
                words.append(word)
    return [Word(x.start, x.end, x.text.strip()) for x in words if x.text.strip()]


def _whole_characters(tokens: Iterable[TimedToken], tokenizer: Tokenizer) -> Iterator[Word]:
    """A token may hold only some of a character's bytes."""
    runs: list[list[TimedToken]] = []
    for timed in tokens:
        if not (runs and tokenizer.continues_character(timed.token)):
            runs.append([])
        runs[-1].append(timed)
    for run in runs:
        yield Word(run[0].start, run[-1].end, tokenizer.codec.decode([x.token for x in run]))
