"""Prompt lookup: proposing that the output goes on as earlier text did, as summaries often do."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from runtime.core.limits import MAX_LOOKUP_MATCH
from runtime.core.request import Request
from runtime.decoding.ngrams import earlier_ends
from runtime.decoding.search import Search
from runtime.speculative.draft_length import MOST_NODES, DraftLength
from runtime.speculative.proposal import Proposal

_PLACES_TRIED = 8
_OUTPUT_SEARCHED = 1024  # of its last tokens


class Match(NamedTuple):
    length: int  # of the output's end that the earlier text has too
    following: Sequence[int]  # how that text goes on


class NgramIndex:
    def __init__(self, text: Sequence[int], output_start: int | None) -> None:
        """With `output_start`, its place in a history, the output is searched too."""
        self._text = text
        self._output_start = output_start
        self._after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for place in range(2, len(text)):
            self._after[text[place - 2], text[place - 1]].append(place)

    def match(self, history: tuple[int, ...]) -> Match | None:
        """The longest of two tokens or more, and the latest among equals."""
        places = [(self._text, at) for at in self._after.get(history[-2:], ())[-_PLACES_TRIED:]]
        if self._output_start is not None:
            start = max(self._output_start, len(history) - _OUTPUT_SEARCHED)
            places += [(history, at) for at in earlier_ends(history, 2, start)][-_PLACES_TRIED:]
        if not places:
            return None
        text, at = max(reversed(places), key=lambda place: _matched(history, *place))
        return Match(_matched(history, text, at), text[at : at + MOST_NODES])


class PromptLookup:
    def __init__(self, length: DraftLength, indexes: dict[Request, NgramIndex]) -> None:
        """`indexes` keeps each request's index from one step to the next."""
        self._length = length
        self._indexes = indexes

    def extend(self, proposal: Proposal) -> bool:
        """Copy what followed each tip's last tokens before. Nothing can be built on that."""
        extended = [tip for tip in proposal.tips if self._extend(proposal, tip)]
        if extended:
            proposal.tips = []
        return bool(extended)

    def _extend(self, proposal: Proposal, tip: Search) -> bool:
        request, index = tip.request, self._index(tip.request)
        matches = [match for path in tip.paths if (match := index.match(path.history))]
        if len(matches) < len(tip.paths):
            return False
        length = min(match.length for match in matches)
        available = min(len(match.following) for match in matches)
        if not (steps := self._length.lookup_steps(length, proposal.drafted, available)):
            return False
        for path, match in zip(tip.paths, matches, strict=True):
            proposal.add(request, request.tree.chain(match.following[:steps], path.node))
        proposal.looked_up, proposal.match_length = steps, length
        return True

    def _index(self, request: Request) -> NgramIndex:
        if request not in self._indexes:
            output_start = None if request.options.no_repeat_ngram_size else len(request.prompt)
            self._indexes[request] = NgramIndex(request.source or request.prompt, output_start)
        return self._indexes[request]


def _matched(history: tuple[int, ...], text: Sequence[int], place: int) -> int:
    most = min(MAX_LOOKUP_MATCH, place, len(history))
    differing = (back for back in range(2, most) if text[place - 1 - back] != history[-1 - back])
    return next(differing, most)
