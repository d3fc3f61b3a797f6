"""Whisper's timestamp rules, as a logits processor."""

from typing import NamedTuple

import numpy as np

from runtime.core.arrays import Array, log_sum_exp


class Place(NamedTuple):
    """Where a sequence stands among segments. Each is text between two timestamps."""

    earliest: int  # timestamp token that may come next
    is_first: bool = False
    has_opened: bool = False  # its last token began a segment
    has_closed: bool = False  # its last token ended one


class TimestampRules:
    def __init__(self, first_timestamp: int, end_token: int, max_initial_index: int | None) -> None:
        """The text tokens are those before `end_token`."""
        self._first = first_timestamp
        self._end_token = end_token
        self._max_initial_index = max_initial_index

    def start(self) -> Place:
        return Place(self._first, is_first=True)

    def advance(self, state: Place, token: int) -> Place:
        if token < self._first:
            return Place(state.earliest + state.has_closed)
        if state.is_first or state.has_closed:
            return Place(token + 1, has_opened=True)
        return Place(token, has_closed=True)  # the next segment may begin at the same time

    def process(self, state: Place, logits: Array) -> Array:
        others, timestamps = logits[: self._first], logits[self._first :]
        others[-1] = -np.inf  # the token that asks for no timestamps
        if state.has_opened:
            timestamps[:] = -np.inf
            return logits
        timestamps[: state.earliest - self._first] = -np.inf
        if state.is_first and self._max_initial_index is not None:
            timestamps[self._max_initial_index + 1 :] = -np.inf
        if state.has_closed:
            others[: self._end_token] = -np.inf
        # A timestamp's probability is spread over many neighbours, so they count together.
        if state.is_first or log_sum_exp(timestamps) > others.max():
            others[:] = -np.inf
        return logits
