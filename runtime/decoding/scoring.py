"""Scoring a given target, as one more decoding strategy."""

from collections.abc import Sequence

from runtime.core.request import SCORED_PER_STEP, Request
from runtime.core.scores import Scores
from runtime.core.tree import Node


class TargetScoring:
    def __init__(self, request: Request) -> None:
        self.request = request
        self._target = request.target or []
        chain = request.tree.chain([*request.prompt, *self._target])
        self._nodes = chain[len(request.prompt) - 1 : -1]
        self._log_probs: list[float] = []

    def asks(self) -> list[Node]:
        done = len(self._log_probs)
        return self._nodes[done : done + SCORED_PER_STEP]

    def advance(self, scores: Sequence[Scores]) -> None:
        tokens = self._target[len(self._log_probs) :]
        self._log_probs += [raw.log_prob(token) for raw, token in zip(scores, tokens, strict=False)]

    def result(self) -> list[float]:
        return self._log_probs
