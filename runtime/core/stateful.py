"""Logits processors whose rule depends on the tokens so far, such as a grammar's."""

from typing import Protocol

from runtime.core.arrays import Array


class StatefulProcessor[State](Protocol):
    """Each sequence carries a state of its own.

    A state is never changed in place. Beams and proposals therefore fork by sharing it.
    """

    def start(self) -> State:
        """The state before the first new token."""

    def advance(self, state: State, token: int) -> State: ...

    def process(self, state: State, logits: Array) -> Array:
        """One sequence's scores for its next token. It may write to `logits`."""
