"""Waiting for a call's jobs, from a thread or from asyncio. Giving up on a call cancels them."""

import queue
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from runtime.decoding.search import Search
from runtime.scheduler.job import Job
from runtime.scheduler.scheduler import Scheduler
from runtime.text.streaming import TextStream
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


class _Pieces:
    """Turns the tokens that a job reports into text. `None` marks the job's end."""

    def __init__(self, job: Job, tokenizer: Tokenizer, send: Callable[[int | None], None]) -> None:
        self.finished = False
        self._job = job
        self._send = send
        self._sent = job.request.output_start
        self._text = TextStream(tokenizer, job.request.context, job.request.options)
        job.observe = self._observe
        job.future.add_done_callback(lambda _: send(None))

    def _observe(self, search: Search) -> None:
        for sequence in search.paths or search.endings:
            for token in sequence.history[self._sent :]:
                self._send(token)
            self._sent = len(sequence.history)

    def text(self, token: int | None) -> str:
        if token is not None:
            return self._text.push(token)
        self.finished = True
        self._job.future.result()
        return self._text.finish()


def stream(scheduler: Scheduler, job: Job, tokenizer: Tokenizer) -> Iterator[str]:
    tokens: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    pieces = _Pieces(job, tokenizer, tokens.put)
    with _submitted(scheduler, [job]):
        while not pieces.finished:
            if text := pieces.text(tokens.get()):
                yield text


async def stream_async(
    scheduler: Scheduler, job: Job, tokenizer: Tokenizer
) -> AsyncGenerator[str, None]:
    import asyncio

    tokens: asyncio.Queue[int | None] = asyncio.Queue()
    event_loop = asyncio.get_running_loop()

    def send(token: int | None) -> None:
        with suppress(RuntimeError):  # the event loop has closed, so nobody is listening
            event_loop.call_soon_threadsafe(tokens.put_nowait, token)

    pieces = _Pieces(job, tokenizer, send)
    with _submitted(scheduler, [job]):
        while not pieces.finished:
            if text := pieces.text(await tokens.get()):
                yield text
