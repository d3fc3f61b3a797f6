"""The decoding loop. Every call, strategy and backend goes through it."""

from collections.abc import Mapping
from concurrent.futures import InvalidStateError
from contextlib import suppress
from math import isfinite
from time import perf_counter
from typing import cast

from runtime.core.errors import InputError
from runtime.core.scores import Scores
from runtime.core.step import Backend, DraftingBatch
from runtime.core.tree import Node
from runtime.decoding.search import Search, Strategy
from runtime.scheduler.job import Job
from runtime.speculative.draft_length import DraftLength, Guesses
from runtime.speculative.draft_model import MOST_SEQUENCES, copy_by_rule, guess


class Loop:
    def __init__(self, backend: Backend) -> None:
        self.batch = backend.open()
        self.running: dict[Job, Strategy] = {}
        self._drafts = backend.drafts
        # A request that always runs alone, with the same guesses, always has the same rounding.
        self._copies_by_rule = backend.keeps_apart
        self._planners: dict[tuple[int, int, bool, bool], DraftLength] = {}

    def admit(self, jobs: list[Job]) -> None:
        self.batch.admit([job.request for job in jobs])
        for job in jobs:
            self.running[job] = job.begin(job.request)
            self._advance(job, {})  # one that asks nothing is finished already

    def step(self) -> None:
        """Move every running job on by a token or more, and retire those that end."""
        for job in [job for job in self.running if job.future.cancelled()]:
            self._retire(job)
        if not self.running:
            return
        planner, began, guesses = self._planner(), perf_counter(), Guesses(0)
        if planner is not None:
            searches = cast(list[Search], list(self.running.values()))
            asks, guesses = guess(cast(DraftingBatch, self.batch), searches, planner)
        else:
            asks = {job.request: self._asks(strategy) for job, strategy in self.running.items()}
        guessed = perf_counter()
        scores = self.batch.step(asks)
        outcomes = []
        for job in list(self.running):
            known = dict(zip(asks[job.request], scores[job.request], strict=True))
            taken = self._advance(job, known)
            outcomes.append((taken, job in self.running and taken <= guesses.steps))
        if planner is not None and guesses.steps:
            planner.record_guesses(guesses, guessed - began, perf_counter() - guessed, outcomes)
        elif planner is not None:
            planner.record_plain(perf_counter() - began)

    def _asks(self, strategy: Strategy) -> list[Node]:
        asked = [*dict.fromkeys(strategy.asks())]  # sequences that have not diverged share a node
        if self._copies_by_rule and isinstance(strategy, Search):
            asked += copy_by_rule(strategy)
        return asked

    def _planner(self) -> DraftLength | None:
        """For the work in hand, if drafting can help with it."""
        if not self._drafts or len(self.running) > MOST_SEQUENCES:
            return None
        sequences, samples, shortlists = 0, False, True
        for strategy in self.running.values():
            if not isinstance(strategy, Search) or not strategy.can_be_drafted:
                return None
            sequences += strategy.request.options.width
            samples |= strategy.request.options.do_sample
            shortlists &= strategy.request.argmax_only
        if sequences > MOST_SEQUENCES:
            return None
        kind = (sequences, len(self.running), samples, shortlists)
        return self._planners.get(kind) or self._planners.setdefault(kind, DraftLength(sequences))

    def _advance(self, job: Job, known: Mapping[Node, Scores]) -> int:
        """Run a job's strategy for as long as `known` has what it asks for. Counts the steps."""
        strategy, taken = self.running[job], 0
        try:
            while nodes := strategy.asks():
                if not all(node in known for node in nodes):
                    return taken
                scores = [known[node] for node in nodes]
                if not all(isfinite(score.log_sum_exp) for score in scores):
                    raise InputError(
                        "The model's scores are not finite: its values overflowed on this input. "
                        "Convert it in a higher precision, or with this input in --samples."
                    )
                strategy.advance(scores)
                taken += 1
                if job.observe is not None:
                    job.observe(strategy)
            result = strategy.result()
            with suppress(InvalidStateError):
                job.future.set_result(result)
        except Exception as error:  # a caller's logits_processor, say: it fails this job alone
            job.fail(error)
        self._retire(job)
        return max(taken, 1)

    def _retire(self, job: Job) -> None:
        del self.running[job]
        self.batch.release(job.request)
        job.request.forget_tree()
