"""Taking several recordings through the scheduler, with a batch of their windows under way."""

from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, NamedTuple

from runtime.core.errors import InputError
from runtime.core.step import Backend
from runtime.inputs.spectrogram import Spectrogram
from runtime.scheduler.scheduler import Scheduler
from runtime.tasks.transcription.options import Plan
from runtime.tasks.transcription.recording import Cursor, Part, Recording
from runtime.tasks.transcription.transcript import Segment


class Source(NamedTuple):
    key: Any  # whatever the caller knows it by
    audio: Any
    cursor: Cursor


class Update(NamedTuple):
    key: Any
    segments: list[Segment]  # the next ones
    cursor: Cursor
    duration: float
    share: float  # of the recording that is done; 1 in its last update


class Failure(NamedTuple):
    key: Any
    error: InputError
    share: float = 1  # nothing of the recording is left to do


Events = Generator[Update | Failure, None, None]


def run(scheduler: Scheduler, plan: Plan, sources: Iterable[Source]) -> Events:
    """A recording is read only when the batch has room for it. Closing this stops the work."""
    batch = _Batch(scheduler, plan, iter(sources))
    try:
        yield from batch.fill()
        while batch.running:
            yield from batch.take_finished()
            yield from batch.fill()
    finally:
        for recording in list(batch.keys):
            batch.drop(recording)


def _usual_size(backend: Backend) -> int:
    """On a CPU, more windows take more memory and are no faster."""
    return max(4, 2 * backend.replicas) if backend.device == "cpu" else 16


class _Batch:
    def __init__(self, scheduler: Scheduler, plan: Plan, sources: Iterator[Source]) -> None:
        self.keys: dict[Recording, Any] = {}
        self.running: dict[Future[Any], tuple[Recording, Part]] = {}
        self._scheduler, self._plan, self._sources = scheduler, plan, sources
        self._size = plan.options.batch_size or _usual_size(scheduler.backend)
        self._finished: SimpleQueue[Future[Any]] = SimpleQueue()

    def fill(self) -> Iterator[Failure]:
        jobs = []
        while len(self.running) < self._size:
            found = next(((x, own) for x in self.keys if (own := x.next_job())), None)
            if found is not None:
                recording, (part, job) = found
                future = job.future if job else Future()
                self.running[future] = recording, part
                future.add_done_callback(self._finished.put)
                if job is None:
                    future.set_result(None)
                else:
                    self._scheduler.check_fits(job.request)
                    jobs.append(job)
            elif (source := next(self._sources, None)) is not None:
                yield from self._open(source)
            else:
                break
        if jobs:
            self._scheduler.submit(jobs, self)

    def take_finished(self) -> list[Update | Failure]:
        """Wait for a job, and give what its result adds."""
        future = self._finished.get()
        if future not in self.running:  # another part of its recording has failed
            return []
        recording, part = self.running.pop(future)
        key, spectrogram = self.keys[recording], recording.spectrogram
        try:
            advances = list(recording.take(part, future.result()))
        except InputError as error:
            self.drop(recording)
            return [Failure(key, error)]
        if recording.is_finished:
            self.drop(recording)
        return [
            Update(key, *advance, spectrogram.duration, advance.cursor.frame / spectrogram.frames)
            for advance in advances
        ]

    def drop(self, recording: Recording) -> None:
        for future in [x for x, (own, _) in self.running.items() if own is recording]:
            del self.running[future]
            future.cancel()
        del self.keys[recording]
        recording.spectrogram.close()

    def _open(self, source: Source) -> Iterator[Failure]:
        try:
            spectrogram = Spectrogram(source.audio, self._plan.inputs.transform)
        except InputError as error:
            yield Failure(source.key, error)
        else:
            self.keys[Recording(self._plan, spectrogram, source.cursor)] = source.key
