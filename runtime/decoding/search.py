"""What the decoding loop asks of a strategy, and what the generating ones have in common."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, Self

from runtime.core.errors import InputError
from runtime.core.options import as_list
from runtime.core.request import Request
from runtime.core.scores import Scores
from runtime.core.tree import Node
from runtime.decoding.logits_processors import Choices, History, LogitsProcessors
from runtime.decoding.sampling import Sampler
from runtime.text.stopping import StopStrings
from runtime.text.tokenizer import Tokenizer

FinishReason = Literal["eos", "stop", "length"]


@dataclass(frozen=True)
class Hypothesis:
    """One output. `token_ids` has no prompt or start token, and keeps the end token."""

    text: str
    token_ids: list[int]
    score: float
    finish_reason: FinishReason
    truncated: bool  # its input was cut
    unknown_tokens: int = 0  # in its input, where the vocabulary could not spell the text
    unknown_characters: str = ""  # the characters that the vocabulary lacks, each once


class Strategy(Protocol):
    def asks(self) -> list[Node]:
        """The nodes whose scores it needs next; none once it has finished."""

    def advance(self, scores: Sequence[Scores]) -> None:
        """Take the scores of the asked nodes."""

    def result(self) -> Any: ...


class Path(NamedTuple):
    """A sequence that is still growing."""

    node: Node
    history: History
    score: float
    lane: int = 0


class Ending(NamedTuple):
    score: float
    history: History
    reason: FinishReason


class Search(ABC):
    """A strategy that generates. `advance` replaces its state, so a shallow copy is a fork."""

    def __init__(self, request: Request, tokenizer: Tokenizer, lanes: int) -> None:
        self.request = request
        self._tokenizer = tokenizer
        self._logits_processors = LogitsProcessors(request)
        self._sampler = Sampler(request) if request.options.do_sample else None
        self._ends = set(as_list(request.options.eos_token_id))
        stop_strings = as_list(request.options.stop_strings)
        self._stop = StopStrings(stop_strings, tokenizer) if stop_strings else None
        node = request.tree.chain(request.prompt)[-1]
        self.paths = [Path(node, tuple(request.prompt), 0.0, lane) for lane in range(lanes)]
        self.endings: list[Ending] = []
        self.alternates: list[
            Node
        ] = []  # for a fork: those that its last step only just passed over
        self._margin = 0.0

    def asks(self) -> list[Node]:
        return [path.node for path in self.paths]

    @abstractmethod
    def advance(self, scores: Sequence[Scores]) -> None: ...

    @property
    def can_be_drafted(self) -> bool:
        """Once the model has read the prompt, and if no caller's code would see the guesses."""
        started = (
            len(self.paths[0].history) > len(self.request.prompt) or len(self.request.prompt) == 1
        )
        return started and not self.request.options.processors

    def fork(self, margin: float) -> Self:
        """A copy to advance on scores that may be off by `margin`."""
        fork = copy.copy(self)
        fork._margin = margin
        return fork

    def result(self) -> list[Hypothesis]:
        if not self.endings:
            raise InputError("The options ban every token, so no output can be finished.")
        request, start = self.request, self.request.output_start
        best = sorted(self.endings, key=lambda ending: -ending.score)
        return [
            Hypothesis(
                self._tokenizer.decode(history[start:], request.context, request.options),
                list(history[start:]),
                score,
                reason,
                request.truncated,
                request.unknown_tokens,
                request.unknown_characters,
            )
            for score, history, reason in best[: request.options.num_return_sequences]
        ]

    def _choices(self, scores: Sequence[Scores], count: int) -> list[Choices]:
        """Each path's best `count` tokens or, when sampling, all that can be drawn."""
        histories = [path.history for path in self.paths]
        if self._sampler is None:
            return self._logits_processors.choices(scores, histories, count)
        choices = self._logits_processors.choices(scores, histories, self._sampler.count)
        return [self._sampler.narrow(choice) for choice in choices]

    def _finish_reason(self, history: History) -> FinishReason | None:
        if history[-1] in self._ends:
            return "eos"
        if self._stop is not None and self._stop.reached(history):
            return "stop"
        return "length" if len(history) >= self.request.max_length else None
