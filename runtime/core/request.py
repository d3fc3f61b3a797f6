"""One input on its way through a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from runtime.core.arrays import Array
from runtime.core.options import Options
from runtime.core.stateful import StatefulProcessor
from runtime.core.tree import Tree

SCORED_PER_STEP = 64  # of a target's tokens, each of which needs a row of logits
FEATURES = "input_features"
FRAMES_PER_POSITION = 2  # of a spectrogram, for each position of the encoder's output
_LIKELY_OUTPUT = 127


@dataclass(frozen=True, eq=False)
class Features:
    """An encoder's input that is not token ids, such as a spectrogram."""

    inputs: Mapping[str, Array]  # by the graph's names, with no batch axis
    length: int  # of the encoder's output

    @classmethod
    def of_spectrogram(cls, spectrogram: Array) -> Features:
        """From [mel bands, frames]."""
        return cls({FEATURES: spectrogram}, spectrogram.shape[1] // FRAMES_PER_POSITION)


class Demand(NamedTuple):
    """How much a request asks of a backend, in tokens."""

    source: int
    prompt: int
    least_new: int  # for each sequence
    likely_new: int
    most_new: int
    sequences: int = 1
    are_beams: bool = False  # which share most of their tokens, where samples share few
    scored: int = 1  # rows of logits in one step


@dataclass(eq=False)
class Request:
    source: list[int]  # the encoder's token ids; empty if there is no encoder or it takes features
    prompt: list[int]  # the decoder's tokens before the first new one
    output_start: int  # where the output begins, which is inside the prompt if a prefix is forced
    max_length: int  # of prompt and new tokens together
    options: Options
    truncated: bool = False
    limit_was_chosen: bool = True  # by the caller or the checkpoint, so reaching it is no surprise
    continues_text: bool = False  # the output carries on the input's sentence
    unknown_tokens: int = 0
    unknown_characters: str = ""
    is_scored: bool = True  # otherwise only its text is wanted
    features: Features | None = None
    target: list[int] | None = None  # tokens to score, in place of generating
    stateful_processors: Sequence[StatefulProcessor[Any]] = ()
    first_sample: int = 0  # if an input's samples are split among several requests
    was_preempted: bool = False
    first_in_line_since: float | None = None  # for a batch that has nothing else to run
    members: list[Request] = field(default_factory=list)  # an ensemble's, one for each model

    @cached_property
    def tree(self) -> Tree:
        return Tree()

    @cached_property
    def source_length(self) -> int:
        return self.features.length if self.features else len(self.source)

    @cached_property
    def argmax_only(self) -> bool:
        """Whether a step's best few tokens are enough for it, with no probabilities."""
        options = self.options
        has_processors = options.processors or self.stateful_processors
        return not (self.is_scored or options.do_sample or options.width > 1 or has_processors)

    @cached_property
    def demand(self) -> Demand:
        options, source, start = self.options, self.source_length, len(self.prompt)
        if self.target is not None:
            new = len(self.target)
            return Demand(source, start, new, new, new, scored=min(new, SCORED_PER_STEP))
        most = self.max_length - start
        least = min(most, options.min_new_tokens or max(0, options.min_length - start))
        likely = min(most, 2 * self.size, _LIKELY_OUTPUT)
        width = options.width
        return Demand(source, start, least, likely, most, width, options.num_beams > 1, width)

    def forget_tree(self) -> None:
        """Free the nodes of a finished request, which its call may hold for long."""
        for request in (self, *self.members):
            vars(request).pop("tree", None)

    def was_cut_short(self, output_tokens: int) -> bool:
        """Whether an output of this size ran into a limit that nobody asked for."""
        return not self.limit_was_chosen and self.output_start + output_tokens >= self.max_length

    @property
    def context(self) -> list[int]:
        """The tokens that the output's text carries on from."""
        return self.prompt[: self.output_start] if self.continues_text else []

    @property
    def size(self) -> int:
        return self.source_length + len(self.prompt)
