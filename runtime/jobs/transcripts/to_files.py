"""Transcribing recordings into files. One that fails leaves the others to go on."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from runtime.bundle.folder import describe_file
from runtime.core.errors import BundleError, InputError
from runtime.jobs.transcripts.formats import OutputFormat, render
from runtime.jobs.transcripts.journal import Journal
from runtime.scheduler.scheduler import Scheduler
from runtime.tasks.transcription.calls import transcript_of
from runtime.tasks.transcription.options import Plan
from runtime.tasks.transcription.recording import Cursor
from runtime.tasks.transcription.run import Events, Failure, Source, Update, run


class FileJob:
    def __init__(
        self, plan: Plan, outputs: Mapping[Path, Path], format: OutputFormat, settings: str
    ) -> None:
        """`outputs` has each recording's file. `settings` is a hash of the models and options."""
        self.done_before: list[Path] = []
        self._plan, self._outputs, self._format, self._settings = plan, outputs, format, settings
        self._journals: dict[Path, Journal] = {}
        self._failures: list[Failure] = []

    def run(self, scheduler: Scheduler) -> Events:
        """Each one's key is its recording's path."""
        try:
            with closing(run(scheduler, self._plan, self._sources())) as events:
                for event in events:
                    with self._failing_alone(event.key):
                        self._record(event)
                        yield event
                    yield from self._new_failures()
            yield from self._new_failures()
        finally:
            for path in list(self._journals):
                self._close(path)

    def _sources(self) -> Iterator[Source]:
        languages = self._plan.languages(len(self._outputs))
        for (path, output), language in zip(self._outputs.items(), languages, strict=True):
            with self._failing_alone(path):
                if not path.is_file():
                    raise InputError(f"{path} is not a file.")
                audio = describe_file(path).xxh3
                self._journals[path] = journal = Journal(output)
                if journal.begin(audio, self._settings):
                    cursor = (
                        journal.advances[-1].cursor if journal.advances else Cursor(0, language)
                    )
                    yield Source(path, path, cursor)
                else:
                    self.done_before.append(path)
                    self._close(path)

    def _record(self, event: Update | Failure) -> None:
        path = event.key
        if (journal := self._journals.get(path)) is None:  # its journal has failed
            return
        if isinstance(event, Update) and event.share < 1:
            journal.append(event.segments, event.cursor)
            return
        if isinstance(event, Update):
            transcript = transcript_of(self._plan, journal.segments + event.segments, event)
            journal.finish(render(transcript, self._format, path.name))
        self._close(path)

    @contextmanager
    def _failing_alone(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (InputError, BundleError, OSError) as error:
            self._failures.append(Failure(path, InputError(str(error))))
            self._close(path)

    def _new_failures(self) -> list[Failure]:
        failures, self._failures = self._failures, []
        return failures

    def _close(self, path: Path) -> None:
        if journal := self._journals.pop(path, None):
            journal.close()
