"""Guessing that an output goes on as earlier text did, as summaries, corrections and code do."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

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
        places += [(history, at) for at in self._places_in_output(history)][-_PLACES_TRIED:]
        if not places:
            return None
        text, at = max(reversed(places), key=lambda place: _matched(history, *place))
        return Match(_matched(history, text, at), text[at : at + _LONGEST_COPY])

    def _places_in_output(self, history: tuple[int, ...]) -> Iterator[int]:
        if self._output_start is None or len(history) < self._output_start + 3:
            return
        at, last = max(self._output_start, len(history) - _OUTPUT_SEARCHED), len(history) - 1
        while (at := history.index(history[last], at + 1)) < last:
            if history[at - 1] == history[last - 1]:
                yield at + 1


def _matched(history: tuple[int, ...], text: Sequence[int], place: int) -> int:
    most = min(LONGEST_MATCH, place, len(history))
    differing = (back for back in range(2, most) if text[place - 1 - back] != history[-1 - back])
    return next(differing, most)
