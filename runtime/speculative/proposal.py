"""The tokens that one step verifies, and the interface of whatever proposes them.

A proposal decides only which scores are computed ahead of need. Each search then advances on exact
scores for as long as it asks for ones that are there, so any proposal gives the same output.
"""

from collections.abc import Iterable, Sequence
from typing import Protocol

from runtime.core.request import Request
from runtime.core.tree import Node
from runtime.decoding.search import Search


class Proposal:
    def __init__(self, searches: Sequence[Search], vocab_size: int, room: int) -> None:
        """`room` is how many nodes may be added to those that the searches ask for."""
        self.tips = list(searches)  # the searches as they would be if all proposals were right
        self.drafted = 0  # steps by the draft model
        self.looked_up = 0  # steps after those, by prompt lookup
        self.match_length = 0  # of the n-gram that prompt lookup went by
        self._vocab_size = vocab_size
        self._room = room
        self._nodes = {search.request: dict.fromkeys(search.asks()) for search in searches}

    @property
    def steps(self) -> int:
        return self.drafted + self.looked_up

    @property
    def asks(self) -> dict[Request, list[Node]]:
        return {request: list(nodes) for request, nodes in self._nodes.items()}

    def add(self, request: Request, nodes: Iterable[Node]) -> bool:
        """Add nodes up to the first that the model cannot take. Returns whether all were added.

        Every proposed token passes this check.
        """
        own = self._nodes[request]
        for node in nodes:
            if node in own:
                continue
            # An output's last token is never fed back, and may have no position embedding.
            has_position = node.position < request.max_length - 1
            if not (has_position and 0 <= node.token < self._vocab_size and self._room > 0):
                return False
            own[node] = None
            self._room -= 1
        return True


class Proposer(Protocol):
    def extend(self, proposal: Proposal) -> bool:
        """Add tokens after the proposal's tips, and move or drop those. False if it has none."""
