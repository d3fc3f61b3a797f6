"""Running one set of sessions on all the cores for one batch, or on one core each for several.

A session's thread count is fixed as it loads, and a second session would hold the weights again.
But ONNX Runtime has a calling thread do all the work that its pool does not pick up. So while
several batches run, the pools' threads are parked: each waits inside a `run_async` callback.
"""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue

from runtime.backends.device import Session, blank_inputs, stopping_at_once


class ThreadPools:
    def __init__(self, sessions: Sequence[Session], threads: int) -> None:
        self._sessions = sessions
        self._pool_size = threads - 1  # the caller is a session's first thread
        self._lock = threading.Lock()
        self._batches = 0
        self._parking: _Parking | None = None

    @contextmanager
    def own_core(self) -> Iterator[None]:
        """For as long as a batch has work. The last one left gets all the cores back."""
        try:
            self._count(1)
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self._batches += change
            if self._batches > 1 and self._parking is None:
                self._parking = _Parking()
                for session in [*self._sessions] * self._pool_size:
                    self._parking.park_a_thread(session)
            elif self._batches <= 1 and self._parking is not None:
                self._parking.end()
                self._parking = None


class _Parking:
    def __init__(self) -> None:
        self._options = stopping_at_once()
        self._is_over = threading.Event()
        self._callbacks: list[weakref.ref[object]] = []
        self._dropped: SimpleQueue[object] = SimpleQueue()

    def park_a_thread(self, session: Session) -> None:
        caller = threading.get_ident()

        def wait(*_: object) -> None:
            if threading.get_ident() != caller:  # a pool whose queue is full runs it here
                self._is_over.wait()

        inputs = blank_inputs(session)  # as the callback's argument too, which keeps them alive
        session.run_async(None, inputs, wait, inputs, self._options)
        self._callbacks.append(weakref.ref(wait, self._dropped.put))

    def end(self) -> None:
        """Returns once no pool's thread needs the GIL, which a session holds as it joins them."""
        self._is_over.set()
        for _ in self._callbacks:
            self._dropped.get()
