"""The measures by which a window's output is kept, decoded again, or dropped as silence."""

import zlib
from collections.abc import Sequence

import numpy as np

from runtime.core.arrays import Array, log_sum_exp
from runtime.core.request import Request
from runtime.core.scores import Scores
from runtime.core.tree import Node
from runtime.decoding.logits_processors import LogitsProcessors


def compression_ratio(tokens: Sequence[int], vocab_size: int) -> float:
    """High for an output that repeats itself. As in transformers, it is of ids and not of text."""
    width = (vocab_size.bit_length() - 1) // 8 + 1
    data = b"".join(token.to_bytes(width, "little") for token in tokens)
    return len(data) / len(zlib.compress(data))


class NextToken:
    """A strategy that gives the log-probabilities of some tokens after a prefix."""

    def __init__(self, request: Request, prefix: Sequence[int], tokens: Sequence[int]) -> None:
        self.request = request
        self._nodes = request.tree.chain(prefix)[-1:]
        self._tokens = list(tokens)

    def asks(self) -> list[Node]:
        return self._nodes

    def advance(self, scores: Sequence[Scores]) -> None:
        self._log_probs: Array = scores[0].logits()[self._tokens] - scores[0].log_sum_exp
        self._nodes = []

    def result(self) -> Array:
        return self._log_probs


class MeanLogProb:
    """A strategy that gives an output's mean log-probability among the tokens that were allowed."""

    def __init__(self, request: Request, output: Sequence[int]) -> None:
        self.request = request
        self._tokens = (*request.prompt, *output)
        self._nodes = request.tree.chain(self._tokens)[len(request.prompt) - 1 : -1]
        self._processors = LogitsProcessors(request)
        self._states = self._processors.start()
        self._log_probs: list[float] = []

    def asks(self) -> list[Node]:
        """No more at once than the rows of logits that the request was admitted with."""
        done = len(self._log_probs)
        return self._nodes[done : done + self.request.demand.scored]

    def advance(self, scores: Sequence[Scores]) -> None:
        options = self.request.options
        count = options.top_k or None if options.do_sample else None
        for node, raw in zip(self.asks(), scores, strict=True):
            history, token = self._tokens[: node.position + 1], self._tokens[node.position + 1]
            ((ids, values),) = self._processors.choices([raw], [history], count, [self._states])
            chosen = values[ids == token].max(initial=-np.inf)
            self._log_probs.append(float(chosen - log_sum_exp(values)))
            self._states = self._processors.advance(self._states, token)

    def result(self) -> float:
        return float(np.mean(self._log_probs))
