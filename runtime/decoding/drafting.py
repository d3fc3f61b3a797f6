"""Draft and verify: a cheap copy of the model guesses some steps, and one exact step checks them.

A guess decides only which scores are computed ahead of need. The strategy then runs on exact
scores, for as long as it asks for ones that are there, so any draft gives the same output.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite

from runtime.backends.step import DraftingBatch
from runtime.decoding.search import Search
from runtime.request import Node, Request

MOST_SEQUENCES = 8  # with more, a step is bound by arithmetic, which drafting only adds to
_MOST_STEPS = 16
_MOST_NODES = 32
_RETRY_AFTER = 256  # steps on one side, before the other is timed again
_MEMORY = 0.9  # how much of an average survives each new sample


def guess(
    batch: DraftingBatch, searches: Sequence[Search], steps: int
) -> tuple[dict[Request, list[Node]], int]:
    """The nodes that the searches would ask for if the draft were right, and the steps drafted."""
    forks = [search.fork() for search in searches]
    nodes = {fork.request: dict.fromkeys(fork.asks()) for fork in forks}
    done = 0
    while forks and done < steps:
        asks = {fork.request: list(dict.fromkeys(fork.asks())) for fork in forks}
        drafted = batch.draft(asks)
        done += 1
        if not all(isfinite(row.log_sum_exp) for rows in drafted.values() for row in rows):
            break
        for fork in forks:
            scores = dict(zip(asks[fork.request], drafted[fork.request], strict=True))
            fork.advance([scores[node] for node in fork.asks()])
            nodes[fork.request].update(dict.fromkeys(fork.asks()))
        forks = [fork for fork in forks if fork.paths]
    return {request: list(asked) for request, asked in nodes.items()}, done


@dataclass
class _Average:
    total: float = 0.0
    weight: float = 0.0

    def add(self, total: float, weight: float = 1.0) -> None:
        self.total = _MEMORY * self.total + total
        self.weight = _MEMORY * self.weight + weight

    @property
    def value(self) -> float:
        return self.total / self.weight


class Planner:
    """How far to draft for one kind of work, from the times and the luck seen so far."""

    def __init__(self, sequences: int) -> None:
        self._most = min(_MOST_STEPS, max(1, _MOST_NODES // sequences - 1))
        self._plain = _Average()  # seconds for a step with no draft
        self._draft = _Average()  # seconds for a drafted step
        self._extra = _Average()  # what each drafted step adds to the exact one
        self._right = _Average(
            19, 20
        )  # the share of drafted steps that the exact model agrees with
        self._plain_steps = 0
        self._streak = 0  # steps since the last change between drafting and not
        self._drafting = False

    def steps(self) -> int:
        if self._plain_steps < 3:
            return 0
        if not self._draft.weight:
            return min(4, self._most)
        best = max(range(self._most + 1), key=self._speed)
        if self._streak >= _RETRY_AFTER:
            return 0 if self._drafting else min(4, self._most)
        return best

    def record_plain(self, seconds: float) -> None:
        if self._plain_steps < 3:  # first steps touch cold memory, so keep the quickest
            self._plain = _Average(min(seconds, self._plain.total or seconds), 1)
        else:
            self._plain.add(min(seconds, 2 * self._plain.value))
        self._plain_steps += 1
        self._count(drafting=False, steps=1)

    def record_draft(
        self,
        steps: int,
        draft_seconds: float,
        exact_seconds: float,
        outcomes: Sequence[tuple[int, bool]],
    ) -> None:
        """`outcomes` has each search's steps taken, and whether it stopped at a wrong guess."""
        self._draft.add(draft_seconds, steps)
        self._extra.add(max(0.0, exact_seconds - self._plain.value), steps)
        right = sum(taken - 1 for taken, _ in outcomes)
        self._right.add(right, right + sum(wrong for _, wrong in outcomes))
        self._count(drafting=True, steps=steps)

    def _speed(self, steps: int) -> float:
        right = min(self._right.value, 0.999)
        taken = (1 - right ** (steps + 1)) / (1 - right)
        return taken / (self._plain.value + steps * (self._draft.value + self._extra.value))

    def _count(self, drafting: bool, steps: int) -> None:
        self._streak = steps + self._streak * (drafting == self._drafting)
        self._drafting = drafting
