"""Guessing that an output goes on as its input did, as summaries and corrections do."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

LONGEST_MATCH = 6  # a longer one is no surer
_PLACES_TRIED = 8


class Match(NamedTuple):
    length: int  # of the output's end that the input has too
    following: int  # where the input goes on


class Copier:
    def __init__(self, read: Sequence[int]) -> None:
        self.read = read
        self._after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for place in range(2, len(read)):
            self._after[read[place - 2], read[place - 1]].append(place)

    def match(self, history: tuple[int, ...]) -> Match | None:
        """The longest of two tokens or more, and the latest among equals."""
        places = self._after.get(history[-2:], ())[-_PLACES_TRIED:]
        return max((Match(self._length(history, place), place) for place in places), default=None)

    def _length(self, history: tuple[int, ...], place: int) -> int:
        most = min(LONGEST_MATCH, place, len(history))
        differing = (
            back for back in range(2, most) if self.read[place - 1 - back] != history[-1 - back]
        )
        return next(differing, most)
