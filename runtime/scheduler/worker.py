"""A thread that runs a scheduling loop, so that concurrent calls share its steps."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from runtime.core.errors import TercetError
from runtime.core.optimizations import Optimizations
from runtime.core.step import Backend
from runtime.scheduler.failures import as_public_error
from runtime.scheduler.job import Job
from runtime.scheduler.loop import Loop
from runtime.scheduler.thread import WorkerThread

CLOSED = "This model is closed. Load it again to use it."
IDLE_SECONDS = 300  # after which the prefix cache is emptied

_POLL_SECONDS = 0.005  # while another batch holds the memory that the first waiting job needs


class Worker:
    def __init__(self, backend: Backend, optimizations: Optimizations, batches: int = 1) -> None:
        self.busy = False
        self._backend: Backend | None = backend
        self._optimizations = optimizations
        self._batches = batches
        self._loop: Loop | None = None
        self._thread = WorkerThread(self._expire, IDLE_SECONDS)
        self._lock = threading.Lock()
        self._arrived: list[Sequence[Job]] = []  # by call; guarded by the lock
        self._unfinished: set[Future[Any]] = set()

    @property
    def unfinished(self) -> int:
        return len(self._unfinished)

    def is_this_thread(self) -> bool:
        return self._thread.is_current()

    def submit(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self._unfinished.add(job.future)
            job.future.add_done_callback(self._unfinished.discard)
        with self._lock:
            self._arrived.append(jobs)
            if not self.busy:
                self._thread.submit(self._work)
                self.busy = True

    def close(self) -> None:
        self._backend = None
        self._thread.stop()
        if not self.busy:  # otherwise the thread does this
            self._abandon([], TercetError(CLOSED))

    def _work(self) -> None:
        while True:
            with self._lock:
                arrived, self._arrived = self._arrived, []
                if not (arrived or self._has_work()):
                    self.busy = False
                    return
            try:
                self._run_round(arrived)
            except BaseException as error:  # no caller may be left waiting
                self._abandon(arrived, as_public_error(error))

    def _has_work(self) -> bool:
        return self._loop is not None and bool(self._loop.running or self._loop.queue)

    def _run_round(self, arrived: Sequence[Sequence[Job]]) -> None:
        loop = self._open_loop()
        for jobs in arrived:
            loop.queue.add_call(jobs)
        loop.run_round()
        if loop.is_blocked:
            time.sleep(_POLL_SECONDS)
        elif not self._has_work():
            loop.rest()

    def _open_loop(self) -> Loop:
        """Apart from `_run_round`, whose frame an error's traceback may keep, with its locals."""
        if (backend := self._backend) is None:
            raise TercetError(CLOSED)
        self._loop = self._loop or Loop(backend, self._optimizations, self._batches)
        return self._loop

    def _abandon(self, arrived: Sequence[Sequence[Job]], error: BaseException) -> None:
        for jobs in arrived:
            for job in jobs:
                job.fail(error)
        loop, self._loop = self._loop, None
        if loop is not None:
            loop.close(error)

    def _expire(self) -> None:
        if (backend := self._backend) is not None:
            backend.expire(IDLE_SECONDS)
