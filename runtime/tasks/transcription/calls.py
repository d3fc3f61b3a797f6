"""Whole transcripts and streams of segments, for a model's methods."""

from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any

from runtime.inputs.forms import naming_input
from runtime.scheduler.scheduler import Scheduler
from runtime.tasks.transcription.options import Plan
from runtime.tasks.transcription.recording import Cursor
from runtime.tasks.transcription.run import Failure, Source, Update, run
from runtime.tasks.transcription.transcript import Segment, Transcript


class ProgressBar:
    def __init__(self, recordings: int, is_shown: bool) -> None:
        self._shares: dict[Any, float] = {}
        self._bar: Any = None
        if is_shown:
            from tqdm import tqdm  # slow to import

            layout = "{percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} to go"
            self._bar = tqdm(total=recordings, bar_format=layout)

    def set(self, key: Any, share: float) -> None:
        """Note how much of one recording is done."""
        self._shares[key], before = share, self._shares.get(key, 0)
        if self._bar is not None:
            self._bar.update(min(share - before, self._bar.total - self._bar.n))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def transcripts(
    scheduler: Scheduler, plan: Plan, recordings: Sequence[Any], shows_progress: bool
) -> list[Transcript]:
    segments: list[list[Segment]] = [[] for _ in recordings]
    found: dict[int, Transcript] = {}
    with (
        closing(updates(scheduler, plan, recordings)) as events,
        closing(ProgressBar(len(recordings), shows_progress)) as bar,
    ):
        for update in events:
            bar.set(update.key, update.share)
            segments[update.key] += update.segments
            if update.share == 1:
                found[update.key] = transcript_of(plan, segments[update.key], update)
    return [found[index] for index in range(len(recordings))]


def transcript_of(plan: Plan, segments: list[Segment], last: Update) -> Transcript:
    text = plan.text_of([token for segment in segments for token in segment.token_ids])
    return Transcript(text, last.cursor.language, last.duration, segments)


def updates(
    scheduler: Scheduler, plan: Plan, recordings: Sequence[Any]
) -> Generator[Update, None, None]:
    """Each one's key is its recording's index. The first failure ends the call."""
    entries = enumerate(zip(recordings, plan.languages(len(recordings)), strict=True))
    sources = [Source(index, audio, Cursor(0, language)) for index, (audio, language) in entries]
    with closing(run(scheduler, plan, sources)) as events:
        for event in events:
            if isinstance(event, Failure):
                with naming_input(event.key, len(recordings)):
                    raise event.error
            yield event
