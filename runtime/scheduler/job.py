"""One input's work, from submission to its result."""

from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from runtime.core.request import Request
from runtime.decoding.search import Strategy


@dataclass(eq=False)
class Job:
    request: Request
    begin: Callable[[Request], Strategy]  # called on admission, so that waiting jobs stay small
    observe: Callable[[Any], None] | None = None  # sees the strategy after each of its steps
    future: Future[Any] = field(default_factory=Future)  # cancelling it stops the job

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)
