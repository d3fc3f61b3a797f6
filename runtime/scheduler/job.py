"""One input's work, from submission to its result."""

from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from runtime.core.request import Request
from runtime.core.step import Batch
from runtime.decoding.strategy import Strategy


@dataclass(eq=False)
class Job:
    request: Request
    begin: Callable[[Request], Strategy]  # called on admission, so that waiting jobs stay small
    observe: Callable[[Any], None] | None = None  # sees the strategy after each of its steps
    # Takes each strategy's result, and either ends the job or gives the strategy that comes next.
    follow: Callable[[Any, Batch], Strategy | None] | None = None
    future: Future[Any] = field(default_factory=Future)  # cancelling it stops the job
    call: object = None  # the same for jobs that were submitted together

    def finish(self, result: Any) -> None:
        with suppress(InvalidStateError):  # it was cancelled meanwhile
            self.future.set_result(result)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)
