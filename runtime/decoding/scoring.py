"""Scoring a given target, as one more strategy of the decoding loop."""

from collections.abc import Sequence

from runtime.core.request import Request
from runtime.core.scores import Scores
from runtime.core.tree import Node

_TOKENS_PER_STEP = 64  # each needs a row of logits


class TargetScoring:
    def __init__(self, request: Request, target: Sequence[int]) -> None:
        self._target = target
        chain = request.tree.chain([*request.prompt, *target])
        self._nodes = chain[len(request.prompt) - 1 : -1]
        self._log_probs: list[float] = []

    def asks(self) -> list[Node]:
        done = len(self._log_probs)
        return self._nodes[done : done + _TOKENS_PER_STEP]

    def advance(self, scores: Sequence[Scores]) -> None:
        tokens = self._target[len(self._log_probs) :]
        self._log_probs += [raw.log_prob(token) for raw, token in zip(scores, tokens, strict=False)]

    def result(self) -> list[float]:
        return self._log_probs
