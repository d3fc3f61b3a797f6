"""The thread that a worker runs on."""

import threading
import weakref
from collections.abc import Callable
from queue import Empty, SimpleQueue

Action = Callable[[], None]
Actions = SimpleQueue[Action | None]


class WorkerThread:
    """Runs actions in order. Unlike an executor, it goes on after the main thread has returned.

    It is a daemon, so that it never keeps a program alive. Its current action is still finished at
    exit, since a forward pass must not outlive the interpreter.
    """

    def __init__(self, when_idle: Action, idle_seconds: float) -> None:
        """`when_idle` is a method. It is held weakly, so that the thread keeps no model loaded."""
        self._actions: Actions = SimpleQueue()
        self._arguments = self._actions, weakref.WeakMethod(when_idle), idle_seconds
        self._thread: threading.Thread | None = None
        self._stop: Callable[[], object] = lambda: None

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def submit(self, action: Action) -> None:
        if self._thread is None or not self._thread.is_alive():
            thread = threading.Thread(target=_run, args=self._arguments, name="tercet", daemon=True)
            thread.start()
            self._thread, self._stop = thread, weakref.finalize(self, _stop, self._actions, thread)
        self._actions.put(action)

    def stop(self) -> None:
        self._stop()


def _run(actions: Actions, when_idle: Callable[[], Action | None], idle_seconds: float) -> None:
    while True:
        try:
            action = actions.get(timeout=idle_seconds)
        except Empty:
            action = when_idle()
        if action is None:
            return
        action()
        del action  # which refers to the model, and would keep it loaded


def _stop(actions: Actions, thread: threading.Thread) -> None:
    actions.put(None)
    if thread is not threading.current_thread():
        thread.join()
