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
_MOST_NODES = 32
_DOUBT = 0.1  # how far off a drafted log-probability may well be
_FIRST_RETRY, _LAST_RETRY = 8, 256  # steps on one side, before the other is timed again


def guess(
    batch: DraftingBatch, searches: Sequence[Search], steps: int
) -> tuple[dict[Request, list[Node]], int]:
    """The nodes that the searches would ask for if the draft were right, and the steps drafted."""
    forks = [search.fork(_DOUBT) for search in searches]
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
            nodes[fork.request].update(dict.fromkeys(fork.asks() + fork.rivals))
        # After a close call, both sides are checked and nothing is built on either.
        forks = [fork for fork in forks if fork.paths and not fork.rivals]
    return {request: list(asked) for request, asked in nodes.items()}, done


@dataclass
class _Average:
    total: float = 0.0
    weight: float = 0.0
    memory: float = 0.9  # how much of it survives each new sample

    def add(self, total: float, weight: float = 1.0) -> None:
        self.total = self.memory * self.total + total
        self.weight = self.memory * self.weight + weight

    def add_time(self, seconds: float, weight: float = 1.0) -> None:
        """Cold memory and busy neighbours only ever add time, so a quick sample outweighs all."""
        if not self.weight or seconds < 0.7 * weight * self.value:
            self.total, self.weight = seconds, weight
        else:
            self.add(min(seconds, 1.5 * weight * self.value), weight)

    @property
    def value(self) -> float:
        return self.total / self.weight


class Planner:
    """How far to draft for one kind of work, from the times and the luck seen so far."""

    def __init__(self, sequences: int) -> None:
        self._most = max(1, _MOST_NODES // sequences - 1)
        self._plain = _Average()  # seconds for a step with no draft
        self._draft = _Average()  # seconds for a drafted step
        self._extra = _Average()  # what each drafted step adds to the exact one
        self._right = _Average(39, 40, 0.97)  # the share of drafted steps that prove right
        self._plain_steps = 0
        self._streak = 0  # steps since the last change between drafting and not
        self._patience = _FIRST_RETRY
        self._drafting = False

    def steps(self) -> int:
        if self._plain_steps < 2:
            return 0
        trial = min(4, self._most)
        if not self._draft.weight:
            return trial
        if self._streak >= (_LAST_RETRY if self._drafting else self._patience):
            self._patience = min(2 * self._patience, _LAST_RETRY)
            return 0 if self._drafting else trial
        return max(range(self._most + 1), key=self._speed)

    def record_plain(self, seconds: float) -> None:
        self._plain.add_time(seconds)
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
        self._draft.add_time(draft_seconds, steps)
        extra = min(exact_seconds - self._plain.value, steps * self._plain.value)
        self._extra.add(max(0.0, extra), steps)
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
