"""Waiting for a call's jobs, from a thread or from asyncio. Giving up on a call cancels them."""

import queue
from collections import deque
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from runtime.scheduler.admission import MAX_SEQUENCES
from runtime.scheduler.events import Event, EventSource
from runtime.scheduler.job import Job
from runtime.scheduler.scheduler import Scheduler
from runtime.text.tokenizer import Tokenizer

Tolerated = tuple[type[Exception], ...]


@contextmanager
def _submitted(scheduler: Scheduler, jobs: Sequence[Job]) -> Iterator[None]:
    try:
        scheduler.submit(jobs, object())
        yield
    finally:
        _cancel(jobs)


def _cancel(jobs: Sequence[Job]) -> None:
    for job in jobs:
        job.future.cancel()


class _Block:
    """Some jobs, whose first failure is raised unless it is a `tolerated` one."""

    def __init__(self, jobs: Sequence[Job], tolerated: Tolerated) -> None:
        self.jobs = jobs
        self._tolerated = tolerated
        self._unfinished = len(jobs)
        self._ended: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        for job in jobs:
            job.future.add_done_callback(self._ended.put)

    def wait_for_all_but(self, count: int) -> None:
        while self._unfinished > count:
            self._unfinished -= 1
            with suppress(*self._tolerated):
                self._ended.get().result()

    def results(self) -> list[Any]:
        self.wait_for_all_but(0)
        return [job.future.exception() or job.future.result() for job in self.jobs]


def run(scheduler: Scheduler, jobs: Sequence[Job], tolerated: Tolerated = ()) -> list[Any]:
    """The jobs' results. The first failure ends the call, unless it is a `tolerated` one."""
    block = _Block(jobs, tolerated)
    with _submitted(scheduler, jobs):
        return block.results()


def run_in_blocks(
    scheduler: Scheduler, blocks: Iterable[Sequence[Job]], tolerated: Tolerated
) -> Generator[list[Any], None, None]:
    """`run` for each block. The next joins as the batch begins to drain, and so keeps it full."""
    call = object()
    running: deque[_Block] = deque()
    try:
        for jobs in blocks:
            if running:
                running[0].wait_for_all_but(MAX_SEQUENCES)
            running.append(_Block(jobs, tolerated))
            scheduler.submit(jobs, call)
            if len(running) > 1:
                yield running[0].results()
                running.popleft()
        if running:
            yield running[0].results()
    finally:
        for block in running:
            _cancel(block.jobs)


async def run_async(scheduler: Scheduler, jobs: Sequence[Job]) -> list[Any]:
    import asyncio  # slow to import, and loaded already by whoever awaits this

    with _submitted(scheduler, jobs):
        return await asyncio.gather(*(asyncio.wrap_future(job.future) for job in jobs))


def events(scheduler: Scheduler, job: Job, tokenizer: Tokenizer) -> Generator[Event, None, None]:
    tokens: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    source = EventSource(job, tokenizer, tokens.put)
    with _submitted(scheduler, [job]):
        while not source.is_finished:
            yield source.event(tokens.get())


async def events_async(
    scheduler: Scheduler, job: Job, tokenizer: Tokenizer
) -> AsyncGenerator[Event, None]:
    import asyncio

    tokens: asyncio.Queue[int | None] = asyncio.Queue()
    event_loop = asyncio.get_running_loop()

    def send(token: int | None) -> None:
        with suppress(RuntimeError):  # the event loop has closed, so nobody is listening
            event_loop.call_soon_threadsafe(tokens.put_nowait, token)

    source = EventSource(job, tokenizer, send)
    with _submitted(scheduler, [job]):
        while not source.is_finished:
            yield source.event(await tokens.get())
