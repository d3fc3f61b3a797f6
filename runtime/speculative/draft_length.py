"""How many tokens to propose."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from runtime.speculative.proposal import Proposal

MOST_NODES = 32  # that one step verifies for its proposals, not counting alternates


class Outcome(NamedTuple):
    """How one search fared in a step."""

    steps: int  # that it took
    was_rejected: bool  # it stopped at a wrong proposal


class DraftLength(Protocol):
    def draft_steps(self) -> int:
        """How far the draft model should go in this step."""

    def lookup_steps(self, match_length: int, drafted: int, available: int) -> int:
        """How many tokens to take by prompt lookup, after `drafted` steps of the draft model."""

    def record(
        self, proposal: Proposal, proposing: float, verifying: float, outcomes: Sequence[Outcome]
    ) -> None:
        """Learn from a step, whose two parts took these many seconds."""


class FixedLength:
    """For a model with no draft model, and for measuring what the adaptive length gains."""

    def __init__(self, draft_steps: int) -> None:
        self._draft_steps = draft_steps

    def draft_steps(self) -> int:
        return self._draft_steps

    def lookup_steps(self, match_length: int, drafted: int, available: int) -> int:
        steps = min(match_length - 1, available)  # a longer match is a surer one
        return steps if 2 * steps >= self._draft_steps - drafted else 0

    def record(
        self, proposal: Proposal, proposing: float, verifying: float, outcomes: Sequence[Outcome]
    ) -> None:
        """There is nothing to learn."""
