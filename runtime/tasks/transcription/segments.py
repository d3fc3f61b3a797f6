"""A window's tokens as timed segments, by transformers' rules."""

from itertools import pairwise
from typing import NamedTuple

from runtime.core.request import FRAMES_PER_POSITION
from runtime.inputs.spectrogram import Spectrogram
from runtime.tasks.transcription.alignment import token_positions
from runtime.tasks.transcription.options import Plan
from runtime.tasks.transcription.transcript import Segment
from runtime.tasks.transcription.window import Decoded
from runtime.tasks.transcription.words import TimedToken, words_of


class Cut(NamedTuple):
    tokens: range  # places in the window's output
    start: int  # these two are frames of the window
    end: int


def segments_of(
    plan: Plan, spectrogram: Spectrogram, frames: range, decoded: Decoded
) -> tuple[list[Segment], int]:
    """The segments of a window, and how many of its `frames` they account for."""

    def seconds(frame: int) -> float:
        time = (frames.start + min(frame, len(frames))) * spectrogram.frame_seconds
        return round(min(time, spectrogram.duration), 3)

    tokens = decoded.tokens[:-1] if decoded.tokens[-1] == plan.end_token else decoded.tokens
    cuts, done = cut_at_timestamps(tokens, plan.inputs.first_timestamp, len(frames))
    timed = None
    if decoded.alignment is not None:
        heard = min(frames.stop, spectrogram.heard_frames) - frames.start
        width = plan.inputs.spec.median_filter_width
        ends = token_positions(decoded.alignment, max(1, heard // FRAMES_PER_POSITION), width)
        # The last token was never fed back, so it takes the time of the one before it.
        times = [seconds(FRAMES_PER_POSITION * x) for x in [0, *ends, [0, *ends][-1]]]
        timed = [TimedToken(x, *span) for x, span in zip(tokens, pairwise(times), strict=False)]
    language = "en" if plan.options.task == "translate" else decoded.language
    segments = []
    for places, start, end in cuts:
        own, words = tokens[places.start : places.stop], None
        if timed is not None:
            spoken = (timed[at] for at in places if tokens[at] < plan.end_token)
            words = words_of(spoken, plan.tokenizer, language)
        segments.append(Segment(seconds(start), seconds(end), plan.text_of(own), own, words))
    return segments, done


def cut_at_timestamps(
    tokens: list[int], first_timestamp: int, frames: int
) -> tuple[list[Cut], int]:
    """Two timestamps in a row end one segment and begin the next.

    Text that is left open at the end is dropped, and the next window starts where it began.
    """

    def frame_at(place: int) -> int:
        return max(0, tokens[place] - first_timestamp) * FRAMES_PER_POSITION

    is_time = [token >= first_timestamp for token in tokens]
    starts = [at for at in range(1, len(tokens)) if is_time[at - 1] and is_time[at]]
    if not starts:
        last = max((at for at in range(len(tokens)) if is_time[at]), default=None)
        end = 0 if last is None else frame_at(last)
        return [Cut(range(len(tokens)), 0, end or frames)], frames
    is_complete = is_time[-2:] == [False, True]
    bounds = [0, *starts, len(tokens)] if is_complete else [0, *starts]
    cuts = [Cut(range(at, to), frame_at(at), frame_at(to - 1)) for at, to in pairwise(bounds)]
    if is_complete:
        return cuts, frames
    cuts[-1] = cuts[-1]._replace(tokens=range(bounds[-2], bounds[-1] + 1))
    return cuts, cuts[-1].end or frames
