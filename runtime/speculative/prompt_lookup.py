"""Guessing that an output goes on as earlier text did, as summaries, corrections and code do."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from runtime.decoding.ngrams import earlier_ends

LONGEST_MATCH = 6  # a longer one is no surer
_PLACES_TRIED = 8
_LONGEST_COPY = 32
_OUTPUT_SEARCHED = 1024  # of its last tokens


class Match(NamedTuple):
    length: int  # of the output's end that the earlier text has too
    following: Sequence[int]  # how that text goes on


class Copier:
    def __init__(self, read: Sequence[int], output_start: int | None) -> None:
        """With `output_start`, its place in a history, the output is searched too."""
        self._read = read
        self._output_start = output_start
        self._after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for place in range(2, len(read)):
            self._after[read[place - 2], read[place - 1]].append(place)

    def match(self, history: tuple[int, ...]) -> Match | None:
        """The longest of two tokens or more, and the latest among equals."""
        places = [(self._read, at) for at in self._after.get(history[-2:], ())[-_PLACES_TRIED:]]
        if self._output_start is not None:
            start = max(self._output_start, len(history) - _OUTPUT_SEARCHED)
            places += [(history, at) for at in earlier_ends(history, 2, start)][-_PLACES_TRIED:]
        if not places:
            return None
        text, at = max(reversed(places), key=lambda place: _matched(history, *place))
        return Match(_matched(history, text, at), text[at : at + _LONGEST_COPY])


def _matched(history: tuple[int, ...], text: Sequence[int], place: int) -> int:
    most = min(LONGEST_MATCH, place, len(history))
    differing = (back for back in range(2, most) if text[place - 1 - back] != history[-1 - back])
    return next(differing, most)
