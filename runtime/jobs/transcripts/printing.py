"""Transcribing recordings to one stream of text, in the order that they were given."""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from runtime.jobs.transcripts.formats import OutputFormat, lines, render
from runtime.jobs.transcripts.places import STANDARD_STREAM
from runtime.scheduler.scheduler import Scheduler
from runtime.tasks.transcription.calls import transcript_of
from runtime.tasks.transcription.options import Plan
from runtime.tasks.transcription.recording import Cursor
from runtime.tasks.transcription.run import Events, Failure, Source, Update, run


def print_transcripts(
    scheduler: Scheduler,
    plan: Plan,
    paths: Sequence[Path],
    format: OutputFormat,
    write: Callable[[str], object],
) -> Events:
    """Plain text is written as it is ready, and other formats as each recording ends."""
    sources = (
        Source(path, sys.stdin.buffer if path == STANDARD_STREAM else path, Cursor(0, language))
        for path, language in zip(paths, plan.languages(len(paths)), strict=True)
    )
    updates: list[Update] = []  # of the recording whose turn it is
    with closing(run(scheduler, plan, sources)) as events:
        for event in _in_order(events, paths):
            if isinstance(event, Update):
                updates.append(event)
                if format == "txt":
                    needs_title = len(paths) > 1 and len(updates) == 1
                    write(f"==> {event.key} <==\n" * needs_title + lines(event.segments))
                elif event.share == 1:
                    segments = [segment for update in updates for segment in update.segments]
                    write(render(transcript_of(plan, segments, event), format, str(event.key)))
            if event.share == 1:
                updates = []
            yield event


def _in_order(events: Events, paths: Sequence[Path]) -> Iterator[Update | Failure]:
    """Each recording's events wait until those before it have ended."""
    held: dict[Path, deque[Update | Failure]] = {path: deque() for path in paths}
    waiting = deque(held.values())
    for event in events:
        held[event.key].append(event)
        while waiting and waiting[0]:
            yield (first := waiting[0].popleft())
            if first.share == 1:
                waiting.popleft()
