"""The decoding loop. Every call, strategy and backend goes through it."""

from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from math import isfinite
from typing import Any

from runtime.backends.step import Batch, Scores
from runtime.decoding.search import Strategy
from runtime.errors import DeviceError
from runtime.request import Node, Request


@dataclass(eq=False)
class Job:
    request: Request
    begin: Callable[[Request], Strategy]  # called on admission, so that waiting jobs stay small
    observe: Callable[[Any], None] | None = None  # sees the strategy after each of its steps
    future: Future[Any] = field(default_factory=Future)  # cancelling it stops the job

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)


class Loop:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.running: dict[Job, Strategy] = {}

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
        # Sequences that have not yet diverged ask for the same node.
        asks = {
            job.request: list(dict.fromkeys(strategy.asks()))
            for job, strategy in self.running.items()
        }
        scores = self.batch.step(asks)
        for job in list(self.running):
            self._advance(job, dict(zip(asks[job.request], scores[job.request], strict=True)))

    def _advance(self, job: Job, known: dict[Node, Scores]) -> None:
        """Run a job's strategy for as long as `known` has the scores that it asks for."""
        strategy = self.running[job]
        try:
            while nodes := strategy.asks():
                if not all(node in known for node in nodes):
                    return
                scores = [known[node] for node in nodes]
                if not all(isfinite(score.log_sum_exp) for score in scores):
                    raise DeviceError(
                        "The model's scores are not finite: its values overflowed on this input. "
                        "Convert it in a higher precision, or with this input in --samples."
                    )
                strategy.advance(scores)
                if job.observe is not None:
                    job.observe(strategy)
            result = strategy.result()
            with suppress(InvalidStateError):
                job.future.set_result(result)
        except Exception as error:  # a caller's logits_processor, say: it fails this job alone
            job.fail(error)
        self._retire(job)

    def _retire(self, job: Job) -> None:
        del self.running[job]
        self.batch.release(job.request)
        job.request.forget_tree()
