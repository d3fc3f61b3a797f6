"""One teacher-forced input, as calibration and parity use it."""

from collections.abc import Sequence
from typing import NamedTuple

from runtime.backends.encoder_inputs import encoder_inputs
from runtime.core.arrays import Array
from runtime.core.options import Options
from runtime.core.request import Features, Request


class Case(NamedTuple):
    source: list[int]  # empty for a decoder-only model, and for a speech model
    target: list[int]  # the decoder's input
    spectrogram: Array | None = None  # a speech model's source


def request_for(case: Case) -> Request:
    request = Request(case.source, case.target[:1], 1, len(case.target) + 1, Options())
    if case.spectrogram is not None:
        request.features = Features.of_spectrogram(case.spectrogram)
    return request


def source_inputs(cases: Sequence[Case]) -> dict[str, Array]:
    """The encoder's inputs, by the names that transformers and the graphs share."""
    return encoder_inputs([request_for(case) for case in cases])
