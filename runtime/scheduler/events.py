"""What a stream is made of: an event for each token, and one for the end."""

from collections.abc import Callable
from typing import NamedTuple

from runtime.decoding.search import Hypothesis, Search
from runtime.scheduler.job import Job
from runtime.text.streaming import TextStream
from runtime.text.tokenizer import Tokenizer


class TokenEvent(NamedTuple):
    text: str  # what this token settled, which may be nothing
    token_id: int


class FinishEvent(NamedTuple):
    text: str  # the rest
    hypothesis: Hypothesis


Event = TokenEvent | FinishEvent


class EventSource:
    """The worker's thread sends a job's tokens, and then None. The caller's makes them events."""

    def __init__(self, job: Job, tokenizer: Tokenizer, send: Callable[[int | None], None]) -> None:
        self.is_finished = False
        self._job = job
        self._send = send
        self._sent = job.request.output_start
        self._text = TextStream(tokenizer, job.request.context, job.request.options)
        job.observe = self._observe
        job.future.add_done_callback(lambda _: send(None))

    def event(self, token: int | None) -> Event:
        if token is not None:
            return TokenEvent(self._text.push(token), token)
        self.is_finished = True
        (hypothesis,) = self._job.future.result()
        return FinishEvent(self._text.finish(), hypothesis)

    def _observe(self, search: Search) -> None:
        for sequence in search.paths or search.endings:
            for token in sequence.history[self._sent :]:
                self._send(token)
            self._sent = len(sequence.history)
