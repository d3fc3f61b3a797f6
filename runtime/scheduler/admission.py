"""The queue of jobs that wait for a place in a batch, and how many of them may join at once."""

import heapq
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from runtime.scheduler.job import Job
from runtime.scheduler.task import Task

MAX_SEQUENCES = 128  # in a model's batch, beams and samples included


class Waiting(NamedTuple):
    place: tuple[int, int]  # its turn, and then the order of arrival
    job: Job
    task: Task | None  # if it has begun


class WaitingQueue:
    """Calls take turns, so that a long one holds no short one up."""

    def __init__(self) -> None:
        self._heap: list[Waiting] = []
        self._turn = 0
        self._arrivals = count()

    def __len__(self) -> int:
        return len(self._heap)

    def add_call(self, jobs: Sequence[Job]) -> None:
        for turn, job in enumerate(jobs, self._turn):
            heapq.heappush(self._heap, Waiting((turn, next(self._arrivals)), job, None))

    def put_back(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            heapq.heappush(self._heap, Waiting(task.place, task.job, task))

    def take(self, sequences: int, most: int) -> list[Waiting]:
        """The first jobs, up to `most` of them and that many sequences. A suspect comes alone."""
        taken: list[Waiting] = []
        while self._heap and len(taken) < most:
            entry = self._heap[0]
            if entry.job.future.done():
                heapq.heappop(self._heap).job.request.forget_tree()
                continue
            sequences -= entry.job.request.options.width
            if sequences < 0 or (taken and (_is_suspect(entry) or _is_suspect(taken[0]))):
                break
            taken.append(heapq.heappop(self._heap))
        return taken

    def note_admitted(self, task: Task) -> None:
        """A new call joins the queue at this task's turn."""
        self._turn = max(self._turn, task.place[0])

    def drain(self) -> list[Job]:
        jobs, self._heap = [entry.job for entry in self._heap], []
        return jobs


def _is_suspect(entry: Waiting) -> bool:
    return entry.task is not None and entry.task.is_suspect
