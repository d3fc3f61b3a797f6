"""Splitting many samples of one input among several jobs.

A request's sequences share one row of the KV cache, and each of them attends over the whole row.
That suits beams, which share most of their tokens. Samples share few, so many of them in one row
would cost by the square of their number.
"""

import threading
from concurrent.futures import Future
from dataclasses import replace
from itertools import chain
from typing import Any

import msgspec

from runtime.core.request import Request
from runtime.scheduler.job import Job

SAMPLES_PER_ROW = 4


def split_request(request: Request) -> list[Request]:
    options = request.options
    # A caller's logits_processor is promised all the sequences at once.
    if options.width <= SAMPLES_PER_ROW or options.num_beams > 1 or options.processors:
        return [request]
    return [
        replace(
            request,
            options=msgspec.structs.replace(
                options, num_return_sequences=min(SAMPLES_PER_ROW, options.width - first)
            ),
            first_sample=first,
            members=[replace(member) for member in request.members],
        )
        for first in range(0, options.width, SAMPLES_PER_ROW)
    ]


def split_job(job: Job) -> list[Job]:
    """The job ends with its parts' hypotheses, best first, or with the first failure."""
    requests = split_request(job.request)
    if len(requests) == 1:
        return [job]
    parts = [Job(request, job.begin) for request in requests]
    futures, lock = [part.future for part in parts], threading.RLock()

    def part_ended(future: Future[Any]) -> None:
        with lock:
            if job.future.done():
                return
            if error := future.exception():
                job.fail(error)
            elif all(other.done() and not other.exception() for other in futures):
                found = chain.from_iterable(other.result() for other in futures)
                job.finish(sorted(found, key=lambda hypothesis: -hypothesis.score))

    def job_ended(_: Future[Any]) -> None:
        with lock:
            while futures:
                futures.pop().cancel()

    job.future.add_done_callback(job_ended)
    for part in parts:
        part.future.add_done_callback(part_ended)
    return parts
