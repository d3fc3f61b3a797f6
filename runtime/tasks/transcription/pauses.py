"""Cutting a recording at pauses, into parts that each fit one window."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from runtime.inputs.spectrogram import DECIBELS_PER_UNIT, Spectrogram

_PAUSE_SECONDS = 0.3
_SEARCHED_SHARE = 0.3  # of a window, at its end
_WORTH_OF_LATENESS = 3 / DECIBELS_PER_UNIT


def parts_between_pauses(spectrogram: Spectrogram) -> Iterator[range]:
    """Each ends in the middle of the quietest stretch near the end of its window."""
    size = spectrogram.window_frames
    searched = int(_SEARCHED_SHARE * size)
    pause = min(round(_PAUSE_SECONDS / spectrogram.frame_seconds), searched)
    start = 0
    while spectrogram.frames - start > size:
        loudness = spectrogram.read(start + size - searched, start + size).mean(axis=1)
        # A later pause is worth a little more noise, since longer parts mean fewer windows.
        lateness = np.linspace(0, _WORTH_OF_LATENESS, searched - pause + 1)
        quietest = (sliding_window_view(loudness, pause).mean(axis=1) - lateness).argmin()
        end = start + size - searched + int(quietest) + pause // 2
        yield range(start, end)
        start = end
    yield range(start, spectrogram.frames)
