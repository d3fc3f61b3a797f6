"""How far to guess ahead, from the times and the luck seen so far."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runtime.speculative.prompt_lookup import LONGEST_MATCH

_MOST_NODES = 32
_SOONEST_RETRY, _LATEST_RETRY = 8, 256  # steps on one side, before the other is timed again
_SPENT_ON_TRIALS = 0.01  # of the time, while drafting seems not to pay


class Guesses(NamedTuple):
    drafted: int  # steps by the quantized copy
    copied: int = 0  # steps after those, from earlier text
    match_length: int = 0  # that the copying rested on

    @property
    def steps(self) -> int:
        return self.drafted + self.copied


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

    def fade(self) -> None:
        """Time has passed, so the next sample counts for more."""
        if self.weight > 1:
            self.add(0, 0)

    @property
    def value(self) -> float:
        return self.total / self.weight


class DraftLength:
    """For one kind of work."""

    def __init__(self, sequences: int) -> None:
        self._most = max(1, _MOST_NODES // sequences - 1)
        self._plain = _Average()  # seconds for a step with no draft
        self._draft = _Average()  # seconds for a drafted step
        self._extra = _Average()  # what each drafted step adds to the exact one
        self._right = _Average(39, 40, 0.97)  # the share of drafted steps that prove right
        self._copies_right = {
            length: _Average(8 * _expected(length), 8, 0.97)
            for length in range(2, LONGEST_MATCH + 1)
        }
        self._plain_steps = 0
        self._streak = 0  # steps since the last change between drafting and not
        self._most_patience = _SOONEST_RETRY  # the first trials are cold, and prove little
        self._drafting = False

    def steps(self) -> int:
        if self._plain_steps < 2:
            return 0
        trial = min(4, self._most)
        if not self._draft.weight:
            return trial
        if self._streak >= (_LATEST_RETRY if self._drafting else self._patience(trial)):
            self._most_patience = min(2 * self._most_patience, _LATEST_RETRY)
            return 0 if self._drafting else trial
        return self._best(self._right.value, self._draft.value, self._most)[1]

    def copied_steps(self, match_length: int, drafted: int, room: int) -> int:
        """How many to copy, at most `room`, after `drafted` steps; 0 if drafting on is better."""
        if not self._draft.weight:
            return 0
        right = self._copies_right[match_length]
        speed, steps = self._best(right.value, 0, min(room, self._most - drafted))
        if steps and speed > self._best(self._right.value, self._draft.value, self._most)[0]:
            return steps
        right.add(0.1 * _expected(match_length), 0.1)  # so that bad luck is forgotten
        return 0

    def record_plain(self, seconds: float) -> None:
        self._plain.add_time(seconds)
        self._plain_steps += 1
        self._draft.fade()
        self._extra.fade()
        self._count(drafting=False, steps=1)

    def record_guesses(
        self,
        guesses: Guesses,
        guess_seconds: float,
        exact_seconds: float,
        outcomes: Sequence[tuple[int, bool]],
    ) -> None:
        """`outcomes` has each search's steps taken, and whether it stopped at a wrong guess."""
        drafted, steps = guesses.drafted, guesses.steps
        extra = min(exact_seconds - self._plain.value, steps * self._plain.value)
        self._extra.add(max(0.0, extra), steps)
        if drafted:
            self._draft.add_time(guess_seconds, drafted)
            right = sum(min(taken - 1, drafted) for taken, _ in outcomes)
            misses = sum(wrong and taken <= drafted for taken, wrong in outcomes)
            self._right.add(right, right + misses)
            self._count(drafting=True, steps=drafted)
        for taken, wrong in outcomes if guesses.copied else ():
            if (right := taken - 1 - drafted) >= 0:
                self._copies_right[guesses.match_length].add(right, right + wrong)

    def _patience(self, trial: int) -> float:
        """A near miss is tried again soon, since that costs little and timings drift."""
        taken = sum(self._right.value**steps for steps in range(trial + 1))
        lost = 1 + trial * (self._draft.value + self._extra.value) / self._plain.value - taken
        return min(max(lost / _SPENT_ON_TRIALS, _SOONEST_RETRY), self._most_patience)

    def _best(self, right: float, guess_seconds: float, most: int) -> tuple[float, int]:
        """The most tokens a second that guesses of this kind give, and with how many steps."""
        best, chance, taken = (1 / self._plain.value, 0), 1.0, 1.0
        plain, each = self._plain.value, guess_seconds + self._extra.value
        for steps in range(1, most + 1):
            chance *= right
            taken += chance
            best = max(best, (taken / (plain + steps * each), steps))
        return best

    def _count(self, drafting: bool, steps: int) -> None:
        self._streak = steps + self._streak * (drafting == self._drafting)
        self._drafting = drafting


def _expected(match_length: int) -> float:
    """The share of copied steps that prove right, before any is seen."""
    return 1 - 1 / match_length
