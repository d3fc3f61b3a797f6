"""One teacher-forced input, as calibration and parity use it."""

from typing import NamedTuple


class Case(NamedTuple):
    source: list[int]  # empty for a decoder-only model
    target: list[int]  # the decoder's input
