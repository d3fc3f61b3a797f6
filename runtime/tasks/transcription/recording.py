"""One recording's way through its windows: transformers' long-form algorithm, on each part.

A recording is one part, unless it is cut at pauses so that its parts can be decoded side by side.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from runtime.inputs.spectrogram import Spectrogram
from runtime.scheduler.job import Job
from runtime.tasks.transcription.options import Plan
from runtime.tasks.transcription.pauses import parts_between_pauses
from runtime.tasks.transcription.segments import segments_of
from runtime.tasks.transcription.silence import is_steady
from runtime.tasks.transcription.transcript import Segment
from runtime.tasks.transcription.window import Decoded, window_job

_MOST_TRUSTED = 0.5  # text from this temperature on is not shown to the next window


class Cursor(NamedTuple):
    """All that it takes to go on with a recording."""

    frame: int = 0
    language: str | None = None  # until it is known
    history: tuple[int, ...] = ()  # the last tokens so far
    trusts_history: bool = True


class Advance(NamedTuple):
    segments: list[Segment]
    cursor: Cursor  # after them


@dataclass(eq=False)
class Part:
    cursor: Cursor
    end: int
    is_running: bool = False
    advances: list[Advance] = field(default_factory=list)  # which wait for the parts before


class Recording:
    def __init__(self, plan: Plan, spectrogram: Spectrogram, cursor: Cursor) -> None:
        self.spectrogram = spectrogram
        self._plan = plan
        self._language = cursor.language
        # Without timestamps, nothing says where a window's last whole sentence ends.
        self._is_cut = plan.options.batched or not plan.options.return_timestamps
        spans = parts_between_pauses(spectrogram) if self._is_cut else [range(spectrogram.frames)]
        self._parts = deque(
            Part(cursor if cursor.frame in span[1:] else Cursor(span.start), span.stop)
            for span in spans
            if span.stop > cursor.frame
        )

    @property
    def is_finished(self) -> bool:
        return not self._parts

    def next_job(self) -> tuple[Part, Job | None] | None:
        """For the first part that can go on. The others wait until one has found the language.

        A window of silence needs no job.
        """
        for part in self._parts:
            if not part.is_running and part.cursor.frame < part.end:
                part.is_running = True
                return part, self._job(part)
            if part.is_running and self._language is None:
                break
        return None

    def take(self, part: Part, decoded: Decoded | None) -> Iterator[Advance]:
        """Take a job's result, and give whatever is now known of the recording, in order."""
        cursor, frames = part.cursor, self._frames(part)
        segments: list[Segment] = []
        done = len(frames)
        if decoded and not decoded.is_silent:  # the language of silence is a mere guess
            self._language = decoded.language
            segments, done = segments_of(self._plan, self.spectrogram, frames, decoded)
        part.cursor = Cursor(
            min(cursor.frame + done, part.end),
            self._language,
            self._history(cursor.history, segments),
            decoded is None or decoded.temperature < _MOST_TRUSTED,
        )
        part.is_running = False
        part.advances.append(Advance(segments, part.cursor))
        while self._parts and (first := self._parts[0]).advances:
            advance = first.advances.pop(0)
            if advance.cursor.frame == first.end:
                self._parts.popleft()
            yield advance

    def _frames(self, part: Part) -> range:
        start = part.cursor.frame
        return range(start, min(start + self.spectrogram.window_frames, part.end))

    def _job(self, part: Part) -> Job | None:
        plan, cursor, frames = self._plan, part.cursor, self._frames(part)
        if plan.options.no_speech_threshold is not None and is_steady(self.spectrogram, frames):
            return None
        # transformers pads a window with zeros, and a clip of its own with silence.
        is_clip = self._is_cut and self.spectrogram.frames > self.spectrogram.window_frames
        padding = self.spectrogram.silence if is_clip else 0
        window = self.spectrogram.window(frames.start, frames.stop, padding)
        context = [*plan.prompt, *cursor.history * cursor.trusts_history]
        return window_job(plan, window, context[-plan.inputs.longest_context :], self._language)

    def _history(self, history: tuple[int, ...], segments: list[Segment]) -> tuple[int, ...]:
        inputs = self._plan.inputs
        for segment in segments if self._plan.options.condition_on_prev_tokens else ():
            ids = segment.token_ids
            opens_the_next = len(ids) > 2 and ids[-2] >= inputs.first_timestamp
            history += tuple(ids[:-1] if opens_the_next else ids)
        return history[-inputs.longest_context :]
