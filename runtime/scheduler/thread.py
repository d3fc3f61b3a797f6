"""The thread that a worker decodes on."""

import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue

Tasks = SimpleQueue[Callable[[], None] | None]


class TaskThread:
    """Runs tasks in order. Unlike an executor, it goes on after the main thread has returned.

    It is a daemon, so that it never keeps a program alive. Its current task is still finished at
    exit, since a forward pass must not outlive the interpreter.
    """

    def __init__(self) -> None:
        self._tasks: Tasks = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._stop: Callable[[], object] = lambda: None

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def submit(self, task: Callable[[], None]) -> None:
        if self._thread is None or not self._thread.is_alive():
            thread = threading.Thread(target=_run, args=[self._tasks], name="tercet", daemon=True)
            thread.start()
            self._thread, self._stop = thread, weakref.finalize(self, _stop, self._tasks, thread)
        self._tasks.put(task)

    def stop(self) -> None:
        self._stop()


def _run(tasks: Tasks) -> None:
    while task := tasks.get():
        task()
        del task  # which refers to the model, and would keep it loaded


def _stop(tasks: Tasks, thread: threading.Thread) -> None:
    tasks.put(None)
    if thread is not threading.current_thread():
        thread.join()
