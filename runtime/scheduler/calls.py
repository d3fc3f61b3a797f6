"""Waiting for a call's jobs, from a thread or from asyncio. Giving up on a call cancels them."""

import queue
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from runtime.scheduler.events import Event, EventSource
from runtime.scheduler.job import Job
from runtime.scheduler.scheduler import Scheduler
from runtime.text.tokenizer import Tokenizer


@contextmanager
def _submitted(scheduler: Scheduler, jobs: Sequence[Job]) -> Iterator[None]:
    try:
        scheduler.submit(jobs)
        yield
    finally:
        for job in jobs:
            job.future.cancel()


def run(
    scheduler: Scheduler, jobs: Sequence[Job], tolerated: tuple[type[Exception], ...] = ()
) -> list[Any]:
    """The jobs' results. The first failure ends the call, unless it is a `tolerated` one."""
    outcomes: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
    for job in jobs:
        job.future.add_done_callback(outcomes.put)
    with _submitted(scheduler, jobs):
        for _ in jobs:
            with suppress(*tolerated):
                outcomes.get().result()
        return [job.future.exception() or job.future.result() for job in jobs]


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
