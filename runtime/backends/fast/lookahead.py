"""Running a lone greedy request some steps ahead, on the bet that it takes each best token.

A run pushes the host's code out of the processor's caches. So the host's work for several steps
costs little more than for one, if it is done together.
"""

from collections.abc import Callable

from runtime.core.options import as_list
from runtime.core.request import Request
from runtime.core.scores import Scores
from runtime.core.tree import Node

# (node, its best token, that token's lead) -> the node to run next, if any
Follow = Callable[[Node, int, float], Node | None]

_FIRST_CREDIT = 16
_PAUSE = 16  # steps, after a lost bet


class Lookahead:
    """One request's bets, and the scores that they gave."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._ends = set(as_list(request.options.eos_token_id))
        self._credit = _FIRST_CREDIT  # how many steps it may bet
        self.scores: dict[Node, Scores] = {}  # not yet asked for

    def take(self, node: Node) -> Scores | None:
        self._credit += 1
        return self.scores.pop(node, None)

    def forget(self) -> None:
        if self.scores:
            self._credit, self.scores = -_PAUSE, {}

    def follow(self, start: Node, steps: int, margin: float) -> Follow:
        """For at most `steps` after `start`, while the best token leads by `margin`."""
        request = self._request
        # An output's last token is never read.
        last = min(start.position + min(steps, self._credit), request.max_length - 2)

        def following(node: Node, token: int, lead: float) -> Node | None:
            if node.position >= last or token in self._ends or lead < margin:
                return None
            return request.tree.child(node, token)

        return following
