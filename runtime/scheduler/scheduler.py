"""The scheduler's front: it checks a call's jobs, and chooses the workers that run them."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from runtime.core import limits
from runtime.core.errors import InputError, TercetError
from runtime.core.optimizations import Optimizations
from runtime.core.request import Request
from runtime.core.step import Backend
from runtime.scheduler.job import Job
from runtime.scheduler.samples import split_job, split_request
from runtime.scheduler.worker import CLOSED, Worker

_SEQUENCES_PER_REPLICA = 32  # with fewer, each core's reading of the weights costs too much


class Scheduler:
    """One worker uses all the cores for each step.

    Bulk work goes to one replica per core instead, which avoids synchronisation. Each has a batch
    of its own, and all share the weights.
    """

    def __init__(self, backend: Backend, optimizations: Optimizations) -> None:
        count = backend.replicas if optimizations.replicas and backend.replicas > 1 else 0
        unspeculative = replace(optimizations, draft_model=False, prompt_lookup=False)
        self._backend: Backend | None = backend
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._main = Worker(backend, optimizations)
        self._replicas = [Worker(backend, unspeculative, count) for _ in range(count)]
        self._workers = [self._main, *self._replicas]
        self._bulk: set[Future[Any]] = set()  # the unfinished jobs of bulk calls

    @property
    def backend(self) -> Backend:
        if os.getpid() != self._process:
            raise TercetError("This model was loaded before a fork. Load it again in the child.")
        if self._backend is None:
            raise TercetError(CLOSED)
        return self._backend

    @property
    def is_idle(self) -> bool:
        return not any(worker.busy for worker in self._workers)

    def check_fits(self, request: Request) -> None:
        """Refuse a request that the memory budget could not hold even if it ran alone."""
        self.backend.check_fits(split_request(request)[0])

    def submit(self, inputs: Sequence[Job], call: object) -> None:
        """Queue some of a call's jobs. `call` is any object that stands for it."""
        _ = self.backend  # before the lock, which a fork may have copied while it was held
        if self._main.is_this_thread():
            raise TercetError("A logits_processor cannot call the model that is running it.")
        jobs = [part for job in inputs for part in split_job(job)]
        for job in jobs:
            job.call = call
        # Like lengths waste least padding, and the short ones leave the batch full to the end.
        jobs.sort(key=lambda job: (-len(job.request.target or ()), -job.request.size))
        with self._lock:
            _ = self.backend
            held = sum(worker.unfinished for worker in self._workers)
            if held + len(inputs) > limits.MAX_QUEUED_INPUTS:
                raise InputError(
                    f"More than {limits.MAX_QUEUED_INPUTS:,} inputs would be waiting. Try later."
                )
            workers = sorted(self._workers_for(jobs), key=lambda worker: worker.unfinished)
            for index, worker in enumerate(workers[: len(jobs)]):
                worker.submit(jobs[index :: len(workers)])

    def close(self) -> None:
        """Fail the calls in progress, and let go of the backend and the caches."""
        if os.getpid() == self._process:
            with self._lock:
                self._backend = None
            for worker in self._workers:
                worker.close()

    def _workers_for(self, jobs: Sequence[Job]) -> list[Worker]:
        """A call joins whichever side has the cores. The replicas have them only for bulk work."""
        count = len(self._replicas)
        is_bulk = self._is_bulk(jobs)
        wanted = self._bulk or (is_bulk and not self._main.unfinished)
        if not (count and wanted and all(self._suits_a_replica(job.request) for job in jobs)):
            return [self._main]
        for job in jobs if is_bulk else ():
            self._bulk.add(job.future)
            job.future.add_done_callback(self._bulk.discard)
        return self._replicas

    def _is_bulk(self, jobs: Sequence[Job]) -> bool:
        """A window of audio is work enough for a core, since its encoder is bound by arithmetic."""
        count = len(self._replicas)
        if all(job.request.features for job in jobs):
            return len(jobs) >= count or bool(self._bulk)
        sequences = sum(job.request.options.width for job in jobs)
        return min(sequences // _SEQUENCES_PER_REPLICA, len(jobs) // 4) >= count

    def _suits_a_replica(self, request: Request) -> bool:
        if request.options.processors:  # a caller's code runs on one thread only
            return False
        try:
            self.backend.check_fits(request, 1 / len(self._replicas), worst_case=True)
        except InputError:
            return False
        return True
