"""What greedy search, beam search and sampling have in common."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from runtime.core.errors import InputError
from runtime.core.options import as_list
from runtime.core.request import Request
from runtime.core.scores import Scores
from runtime.core.tree import Node
from runtime.decoding.logits_processors import Choices, History, LogitsProcessors, States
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


class Path(NamedTuple):
    """A sequence that is still growing."""

    node: Node
    history: History
    score: float
    lane: int  # which sample or beam it is
    states: States  # of the request's stateful logits processors


class Ending(NamedTuple):
    score: float
    history: History
    reason: FinishReason


class Search(ABC):
    """A strategy that generates. `advance` replaces its state, so a shallow copy is a fork."""

    def __init__(self, request: Request, tokenizer: Tokenizer, lanes: range) -> None:
        self.request = request
        self._tokenizer = tokenizer
        self._logits_processors = LogitsProcessors(request)
        self._sampler = Sampler(request) if request.options.do_sample else None
        self._ends = set(as_list(request.options.eos_token_id))
        stop_strings = as_list(request.options.stop_strings)
        self._stop = StopStrings(stop_strings, tokenizer) if stop_strings else None
        node = request.tree.chain(request.prompt)[-1]
        states = self._logits_processors.start()
        self.paths = [Path(node, tuple(request.prompt), 0.0, lane, states) for lane in lanes]
        self.endings: list[Ending] = []
        self.alternates: list[Node] = []  # of a fork: tokens that came within its margin
        self._margin = 0.0

    def asks(self) -> list[Node]:
        return [path.node for path in self.paths]

    @abstractmethod
    def advance(self, scores: Sequence[Scores]) -> None: ...

    @property
    def can_speculate(self) -> bool:
        """After the prefill, and if no caller's code would see the proposals."""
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
        histories, states = [x.history for x in self.paths], [x.states for x in self.paths]
        wanted = count if self._sampler is None else self._sampler.count
        choices = self._logits_processors.choices(scores, histories, wanted, states)
        if self._sampler is None:
            return choices
        return [self._sampler.narrow(choice) for choice in choices]

    def _finish_reason(self, history: History) -> FinishReason | None:
        if history[-1] in self._ends:
            return "eos"
        if self._stop is not None and self._stop.reached(history):
            return "stop"
        return "length" if len(history) >= self.request.max_length else None
