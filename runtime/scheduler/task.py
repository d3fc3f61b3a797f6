"""A job as a scheduling loop holds it, with the state that outlives a preemption."""

from dataclasses import dataclass
from math import isfinite

from runtime.core.errors import InputError
from runtime.core.request import Request
from runtime.core.scores import Scores
from runtime.core.step import Batch
from runtime.core.tree import Node
from runtime.decoding.strategy import Strategy, advance
from runtime.scheduler.job import Job


@dataclass(eq=False)
class Task:
    job: Job
    request: Request
    strategy: Strategy
    place: tuple[int, int]  # in the queue, where it returns if it is preempted
    # What each step asked. An int8 model's KV cache is rebuilt by the same forward passes,
    # since a prefill of the same tokens would round differently. None if a prefill will do.
    log: list[list[Node]] | None
    replayed: int = 0  # how much of the log the KV cache holds
    is_prefilled: bool = False
    has_advanced: bool = False  # since it was last admitted
    is_suspect: bool = False  # it was in a step that failed, and has not advanced since

    @property
    def is_replaying(self) -> bool:
        return self.log is not None and self.replayed < len(self.log)

    def asks(self) -> list[Node]:
        if self.log and self.is_replaying:
            return self.log[self.replayed]
        return list(dict.fromkeys(self.strategy.asks()))  # samples may still share a node

    def take(self, nodes: list[Node], scores: list[Scores], batch: Batch) -> int:
        """Advance for as long as these scores are the ones needed, and count the steps."""
        was_replaying, self.is_prefilled = self.is_replaying, True
        self.replayed += 1
        if was_replaying:
            return 0
        if self.log is not None:
            self.log.append(nodes)
        self.has_advanced, self.is_suspect = True, False
        known, steps = dict(zip(nodes, scores, strict=True)), 0
        while asked := self.strategy.asks():
            if not all(node in known for node in asked):
                return steps
            if not all(isfinite(known[node].log_sum_exp) for node in asked):
                raise InputError(
                    "The model's scores are not finite: its values overflowed on this input. "
                    "Convert it in a higher precision, or with this input in --samples."
                )
            advance(self.strategy, known, batch)
            steps += 1
            if self.job.observe is not None:
                self.job.observe(self.strategy)
        if self.job.follow is None:
            self.job.finish(self.strategy.result())
        else:
            self.strategy = self.job.follow(self.strategy.result(), batch) or self.strategy
        return steps

    def lose_cache(self) -> None:
        self.replayed, self.is_prefilled, self.has_advanced = 0, False, False
