"""Which thread decodes a call: the model's own, or in bulk one for each core."""

import os
import threading
from collections.abc import Sequence

from runtime.core import limits
from runtime.core.errors import InputError, TercetError
from runtime.core.step import Backend
from runtime.scheduler.job import Job
from runtime.scheduler.worker import CLOSED, Worker

_SEQUENCES_PER_CORE = 32  # with fewer, reading the weights for each core costs more than it saves


class Scheduler:
    """Cores that share a step wait for each other and for the host; with a batch each, not."""

    def __init__(self, backend: Backend) -> None:
        self._backend: Backend | None = backend
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._main = Worker(backend)
        self._crew = [Worker(part) for part in backend.by_core()]
        self._workers = [self._main, *self._crew]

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

    def submit(self, jobs: Sequence[Job]) -> None:
        """Queue one call's jobs."""
        _ = self.backend  # before the lock, which a fork may have copied while it was held
        if self._main.is_this_thread():
            raise TercetError("A logits_processor cannot call the model that is running it.")
        # Like lengths waste least padding, and the short ones leave the batch full to the end.
        ordered = sorted(jobs, key=lambda job: -job.request.size)
        with self._lock:
            _ = self.backend
            held = sum(worker.unfinished for worker in self._workers)
            if held + len(jobs) > limits.MAX_QUEUED_INPUTS:
                raise InputError(
                    f"More than {limits.MAX_QUEUED_INPUTS:,} inputs would be waiting. Try later."
                )
            workers = sorted(self._workers_for(jobs), key=lambda worker: worker.unfinished)
            for index, worker in enumerate(workers[: len(jobs)]):
                worker.submit(ordered[index :: len(workers)])

    def close(self) -> None:
        """Fail the calls in progress, and let go of the backend and the caches."""
        if os.getpid() == self._process:
            with self._lock:
                self._backend = None
            for worker in self._workers:
                worker.close()

    def _workers_for(self, jobs: Sequence[Job]) -> list[Worker]:
        # A caller's code runs on one thread only. Otherwise whoever has the cores keeps them.
        if not self._crew or any(job.request.options.processors for job in jobs):
            return [self._main]
        if any(worker.unfinished for worker in self._crew):
            return self._crew
        sequences = sum(job.request.options.width for job in jobs)
        is_bulk = min(sequences // _SEQUENCES_PER_CORE, len(jobs) // 4) >= len(self._crew)
        return self._crew if is_bulk and not self._main.unfinished else [self._main]
