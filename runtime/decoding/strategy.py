"""What the scheduler asks of a decoding strategy: greedy or beam search, sampling, or scoring."""

from collections.abc import Sequence
from typing import Any, Protocol, cast

from runtime.core.request import Request
from runtime.core.scores import Scores, ShortlistMiss
from runtime.core.step import Batch, ShortlistBatch
from runtime.core.tree import Node


class Strategy(Protocol):
    request: Request

    def asks(self) -> list[Node]:
        """The nodes whose scores it needs next; none once it has finished."""

    def advance(self, scores: Sequence[Scores]) -> None:
        """Take the scores of the asked nodes. A `ShortlistMiss` must leave it as it was."""

    def result(self) -> Any: ...


def advance(strategy: Strategy, known: dict[Node, Scores], batch: Batch) -> None:
    """Take a strategy one step on. If a shortlist is not enough, `known` gets the whole scores."""
    nodes = strategy.asks()
    try:
        strategy.advance([known[node] for node in nodes])
    except ShortlistMiss:
        known |= cast(ShortlistBatch, batch).rescore(strategy.request)
        strategy.advance([known[node] for node in nodes])
