"""Chunked prefill: which tasks take the next step, after a share of work on new ones' inputs."""

from collections.abc import Sequence
from itertools import zip_longest

from runtime.core.step import Batch
from runtime.scheduler.task import Task

# Tokens of prefill between two steps. Large chunks are quicker, and small ones keep streams going.
TOKENS_ALONE = 1024
TOKENS_SHARED = 256


def token_budget(running: Sequence[Task]) -> int:
    is_one_call = all(task.job.call is running[0].job.call for task in running)
    return TOKENS_ALONE if is_one_call else TOKENS_SHARED


def prefill(batch: Batch, tasks: Sequence[Task], tokens: int, turn: int) -> list[Task]:
    """Do one chunk of prefill, and return the tasks that should take a step now."""
    new = in_turns([task for task in tasks if not task.is_prefilled], turn)
    ready = set(batch.prefill({task.request: task.asks() for task in new}, tokens))
    decoding = [task for task in tasks if task.is_prefilled]
    # A call waits for all its inputs anyway, so its tasks wait for each other and then share steps.
    still_prefilling = {task.job.call for task in new if task.request not in ready}
    if all(task.job.call in still_prefilling for task in decoding):
        decoding = []
    return decoding + [task for task in new if task.request in ready]


def in_turns(tasks: Sequence[Task], turn: int) -> list[Task]:
    """Each call's first task, then each one's second, and so on. Calls take turns to be first."""
    by_call: dict[object, list[Task]] = {}
    for task in tasks:
        by_call.setdefault(task.job.call, []).append(task)
    calls = list(by_call.values())
    first = turn % len(calls)
    return [task for rank in zip_longest(*calls[first:], *calls[:first]) for task in rank if task]
