"""One decoding step: propose tokens, score them in the batch, and advance each task."""

from collections.abc import Sequence
from time import perf_counter

from runtime.core.request import Request
from runtime.core.step import Batch
from runtime.core.tree import Node
from runtime.scheduler.failures import as_public_error
from runtime.scheduler.prefill import in_turns
from runtime.scheduler.task import Task
from runtime.speculative.draft_length import Outcome
from runtime.speculative.speculator import Speculator


def decode(
    batch: Batch,
    tasks: Sequence[Task],
    speculator: Speculator,
    max_scored: int,
    turn: int,
    may_speculate: bool,
) -> None:
    """Step as many of the tasks as have `max_scored` nodes to score between them."""
    asks = {task.request: task.asks() for task in tasks}
    if sum(map(len, asks.values())) > max_scored:
        tasks = _those_that_fit(in_turns(tasks, turn), asks, max_scored)
        asks = {task.request: asks[task.request] for task in tasks}
    may_speculate = may_speculate and not any(task.is_replaying for task in tasks)
    spare = max_scored - sum(map(len, asks.values())) if may_speculate else 0

    began = perf_counter()
    speculation = speculator.propose(batch, [task.strategy for task in tasks], spare)
    if speculation is not None:
        asks |= speculation.proposal.asks
    proposed = perf_counter()
    scores = batch.step(asks)
    taken = []
    for task in tasks:
        try:
            taken.append(task.take(asks[task.request], scores[task.request], batch))
        except BaseException as error:  # in a caller's logits_processor, say
            task.job.fail(as_public_error(error))
            taken.append(1)

    if speculation is not None:
        proposal, length = speculation
        outcomes = [
            Outcome(steps, steps <= proposal.steps and not task.job.future.done())
            for task, steps in zip(tasks, taken, strict=True)
        ]
        length.record(proposal, proposed - began, perf_counter() - proposed, outcomes)


def _those_that_fit(
    tasks: Sequence[Task], asks: dict[Request, list[Node]], max_scored: int
) -> Sequence[Task]:
    """The first, and as many after it as there is room for."""
    scored = 0
    for count, task in enumerate(tasks):
        scored += len(asks[task.request])
        if count and scored > max_scored:
            return tasks[:count]
    return tasks
