"""What `transcribe` returns. Times are in seconds from the start of the recording."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Word:
    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Segment:
    start: float
    end: float
    text: str
    token_ids: list[int]  # with its timestamp tokens
    words: list[Word] | None  # None unless word timestamps were asked for


@dataclass(frozen=True)
class Transcript:
    text: str
    language: str | None  # its code; None if it was to be detected, and there was no speech
    duration: float
    segments: list[Segment]
