"""A draft length that follows the measured times and acceptance rates."""

from collections.abc import Sequence
from dataclasses import dataclass

from runtime.core.limits import MAX_LOOKUP_MATCH
from runtime.speculative.draft_length import Outcome
from runtime.speculative.proposal import Proposal

_SOONEST_RETRY, _LATEST_RETRY = 8, 256  # steps with or without the draft model, before a trial
_SPENT_ON_TRIALS = 0.01  # of the time, while the draft model seems not to pay
_TRIAL_STEPS = 4


@dataclass
class _Average:
    """An exponential moving average."""

    total: float = 0.0
    weight: float = 0.0
    decay: float = 0.9  # how much of it survives each new sample

    def add(self, total: float, weight: float = 1.0) -> None:
        self.total = self.decay * self.total + total
        self.weight = self.decay * self.weight + weight

    def add_time(self, seconds: float, weight: float = 1.0) -> None:
        """Noise only adds time. So a far quicker sample resets it, and a slow one is capped."""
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


class AdaptiveLength:
    """Chooses the length that gives the most tokens a second, for one kind of work.

    Now and then it tries the side that seems slower, with the draft model or without, since
    timings drift.
    """

    def __init__(self, most_steps: int) -> None:
        self._most = most_steps
        self._plain = _Average()  # seconds for a step with no proposal
        self._draft = _Average()  # seconds for a step of the draft model
        self._verify = _Average()  # seconds that each proposed step adds to the exact one
        self._acceptance = _Average(39, 40, 0.97)  # of the draft model's steps
        self._lookup_acceptance = {
            length: _Average(8 * _prior(length), 8, 0.97)
            for length in range(2, MAX_LOOKUP_MATCH + 1)
        }
        self._plain_steps = 0
        self._is_drafting = False
        self._streak = 0  # steps since `_is_drafting` last changed
        self._longest_wait = _SOONEST_RETRY  # the first trials run cold, and prove little

    def draft_steps(self) -> int:
        if self._plain_steps < 2:
            return 0
        trial = min(_TRIAL_STEPS, self._most)
        if not self._draft.weight:
            return trial
        if self._streak >= (_LATEST_RETRY if self._is_drafting else self._wait(trial)):
            self._longest_wait = min(2 * self._longest_wait, _LATEST_RETRY)
            return 0 if self._is_drafting else trial
        return self._best_with_draft_model()[1]

    def lookup_steps(self, match_length: int, drafted: int, available: int) -> int:
        """None, unless that is quicker than going on with the draft model."""
        if not self._draft.weight:
            return 0
        acceptance = self._lookup_acceptance[match_length]
        speed, steps = self._best(acceptance.value, 0, min(available, self._most - drafted))
        if steps and speed > self._best_with_draft_model()[0]:
            return steps
        acceptance.add(0.1 * _prior(match_length), 0.1)  # so that bad luck is forgotten
        return 0

    def record(
        self, proposal: Proposal, proposing: float, verifying: float, outcomes: Sequence[Outcome]
    ) -> None:
        drafted, steps = proposal.drafted, proposal.steps
        if not steps:
            self._record_plain(proposing + verifying)
            return
        extra = min(verifying - self._plain.value, steps * self._plain.value)
        self._verify.add(max(0.0, extra), steps)
        if drafted:
            self._draft.add_time(proposing, drafted)
            accepted = sum(min(outcome.steps - 1, drafted) for outcome in outcomes)
            rejected = sum(x.was_rejected and x.steps <= drafted for x in outcomes)
            self._acceptance.add(accepted, accepted + rejected)
            self._count(is_drafting=True, steps=drafted)
        for outcome in outcomes if proposal.looked_up else ():
            if (accepted := outcome.steps - 1 - drafted) >= 0:
                acceptance = self._lookup_acceptance[proposal.match_length]
                acceptance.add(accepted, accepted + outcome.was_rejected)

    def _record_plain(self, seconds: float) -> None:
        self._plain.add_time(seconds)
        self._plain_steps += 1
        self._draft.fade()
        self._verify.fade()
        self._count(is_drafting=False, steps=1)

    def _wait(self, trial: int) -> float:
        """Plain steps until the next trial. One that is expected to lose little comes soon."""
        gained = sum(self._acceptance.value**steps for steps in range(trial + 1))
        lost = 1 + trial * (self._draft.value + self._verify.value) / self._plain.value - gained
        return min(max(lost / _SPENT_ON_TRIALS, _SOONEST_RETRY), self._longest_wait)

    def _best_with_draft_model(self) -> tuple[float, int]:
        return self._best(self._acceptance.value, self._draft.value, self._most)

    def _best(self, acceptance: float, seconds_to_propose: float, most: int) -> tuple[float, int]:
        """The most tokens a second that a proposer can give, and with how many steps."""
        best, chance, tokens = (1 / self._plain.value, 0), 1.0, 1.0
        plain, each = self._plain.value, seconds_to_propose + self._verify.value
        for steps in range(1, most + 1):
            chance *= acceptance
            tokens += chance
            best = max(best, (tokens / (plain + steps * each), steps))
        return best

    def _count(self, is_drafting: bool, steps: int) -> None:
        self._streak = steps + self._streak * (is_drafting == self._is_drafting)
        self._is_drafting = is_drafting


def _prior(match_length: int) -> float:
    """Prompt lookup's acceptance rate, before any has been seen."""
    return 1 - 1 / match_length
