"""One input on its way through a model, and the tree of tokens that decoding grows for it."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from runtime.core.options import Options
from runtime.core.tree import Tree
from runtime.speculative.prompt_lookup import Copier


@dataclass(eq=False)
class Request:
    source: list[int]  # what the encoder reads; empty for a decoder-only model
    prompt: list[int]  # what the decoder reads before it first chooses
    output_start: int  # where the output begins, which is inside the prompt if a prefix is forced
    max_length: int  # of prompt and new tokens together
    options: Options
    truncated: bool = False
    limit_was_chosen: bool = True  # by the caller or the checkpoint, so reaching it is no surprise
    continues_text: bool = False  # the output carries on the input's sentence
    source_is_readable: bool = True  # by the decoder, whose vocabulary may be smaller
    unknown_tokens: int = 0
    unknown_characters: str = ""
    is_scored: bool = True  # otherwise only its text is wanted
    members: list[Request] = field(default_factory=list)  # an ensemble's, one for each model

    @cached_property
    def tree(self) -> Tree:
        return Tree()

    @cached_property
    def copier(self) -> Copier:
        may_repeat = not self.options.no_repeat_ngram_size
        source = self.source if self.source_is_readable else []
        return Copier(source or self.prompt, len(self.prompt) if may_repeat else None)

    @cached_property
    def argmax_only(self) -> bool:
        """Whether it needs nothing of a step but the best few tokens: no probabilities."""
        options = self.options
        return not (self.is_scored or options.do_sample or options.width > 1 or options.processors)

    def forget_tree(self) -> None:
        """Free the nodes of a finished request, which its call may hold for long."""
        for request in (self, *self.members):
            vars(request).pop("tree", None)
            vars(request).pop("copier", None)

    def was_cut_short(self, output_tokens: int) -> bool:
        """Whether an output of this size ran into a limit that nobody asked for."""
        return not self.limit_was_chosen and self.output_start + output_tokens >= self.max_length

    @property
    def context(self) -> list[int]:
        """The tokens that the output's text carries on from."""
        return self.prompt[: self.output_start] if self.continues_text else []

    @property
    def size(self) -> int:
        return len(self.source) + len(self.prompt)
