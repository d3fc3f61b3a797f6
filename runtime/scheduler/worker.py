"""A thread that runs a decoding loop, so that concurrent calls share its steps."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from operator import itemgetter
from typing import Any

from runtime.core.errors import DeviceError, TercetError, brief
from runtime.core.step import Backend
from runtime.scheduler.job import Job
from runtime.scheduler.loop import Loop
from runtime.scheduler.thread import TaskThread

CLOSED = "This model is closed. Load it again to use it."

_OFFERED = 128  # how many waiting jobs the batch may choose from


class Worker:
    def __init__(self, backend: Backend) -> None:
        self._backend: Backend | None = backend
        self._loop: Loop | None = None
        self._thread = TaskThread()
        self._lock = threading.Lock()
        self._arrived: list[tuple[int, Job]] = []  # with its turn; guarded by the lock
        self._waiting: list[tuple[int, Job]] = []  # the thread's own, in order of turn
        self._turn = 0
        self.busy = False
        self._unfinished: set[Future[Any]] = set()

    @property
    def unfinished(self) -> int:
        return len(self._unfinished)

    def is_this_thread(self) -> bool:
        return self._thread.is_current()

    def submit(self, jobs: Sequence[Job]) -> None:
        """Calls take turns, so that a long one holds no short one up."""
        for job in jobs:
            self._unfinished.add(job.future)
            job.future.add_done_callback(self._unfinished.discard)
        with self._lock:
            self._arrived += enumerate(jobs, self._turn)
            if not self.busy:
                self._thread.submit(self._work)
                self.busy = True

    def close(self) -> None:
        self._backend = None
        self._thread.stop()
        self._loop = None

    def _work(self) -> None:
        offered_at = -1  # how many were running when the batch last turned jobs away
        while True:
            with self._lock:
                arrived, self._arrived = self._arrived, []
                if not (arrived or self._waiting or (self._loop and self._loop.running)):
                    self.busy = False
                    return
            if arrived:
                self._waiting = sorted(self._waiting + arrived, key=itemgetter(0))
            joining: list[Job] = []
            try:
                if (backend := self._backend) is None:
                    raise TercetError(CLOSED)
                loop = self._loop = self._loop or Loop(backend)
                if self._waiting and (arrived or len(loop.running) != offered_at):
                    joining = self._take(loop)
                    if joining:
                        loop.admit(joining)
                    offered_at = len(loop.running) or -1
                    joining = []
                loop.step()
            except BaseException as error:  # no caller may be left waiting
                self._abandon(joining, error)

    def _take(self, loop: Loop) -> list[Job]:
        offered = [entry for entry in self._waiting[:_OFFERED] if not entry[1].future.done()]
        count = loop.batch.room([job.request for _, job in offered]) if offered else 0
        self._waiting[:_OFFERED] = offered[count:]
        if count:
            self._turn = offered[count - 1][0]
        return [job for _, job in offered[:count]]

    def _abandon(self, joining: list[Job], error: BaseException) -> None:
        """A step failed: drop the caches that it may have half written, and fail their jobs."""
        jobs = [*joining, *(self._loop.running if self._loop else ())]
        self._loop = None
        if not jobs or self._backend is None:
            jobs += [job for _, job in self._waiting]
            self._waiting = []
        if _is_out_of_memory(error):
            error = DeviceError(
                "The device ran out of memory. The model is still usable: try shorter inputs, "
                f"fewer beams or a lower precision. ({brief(error)})"
            )
        for job in jobs:
            job.fail(error)


def _is_out_of_memory(error: BaseException) -> bool:
    # ONNX Runtime and torch report it as a runtime error that only its text tells apart.
    signs = ("out of memory", "failed to allocate", "cannot allocate", "bad_alloc", "alloc_failed")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)
