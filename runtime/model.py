"""A loaded model: the interface that apps call."""

from collections import deque
from collections.abc import AsyncIterator, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, closing
from typing import Any, Self

from runtime.bundle.folder import Bundle
from runtime.core.errors import InputError, OptionError, TercetError
from runtime.core.optimizations import Optimizations
from runtime.core.options import unwrap
from runtime.core.request import Request
from runtime.core.step import Backend
from runtime.decoding.beam import BeamSearch
from runtime.decoding.greedy import GreedySearch
from runtime.decoding.scoring import TargetScoring
from runtime.decoding.search import Hypothesis, Search
from runtime.inputs.audio import Audio, listed_audio
from runtime.inputs.forms import Input, listed, naming_input, options_per_input
from runtime.inputs.processor import BundleProcessor, InputProcessor
from runtime.reports import report_cut_outputs, report_truncation, report_unknown_text
from runtime.scheduler import calls
from runtime.scheduler.job import Job
from runtime.scheduler.scheduler import Scheduler
from runtime.tasks.transcription import calls as transcription
from runtime.tasks.transcription.options import Plan
from runtime.tasks.transcription.transcript import Segment


class Model:
    """Made by `runtime.load`. Threads and tasks may share it; their calls are batched together.

    An input is a string, a list of token ids or a list of chat messages. Each method takes one
    input and returns one result, or takes a list and returns a list in the same order.
    """

    def __init__(
        self, backend: Backend, processor: InputProcessor, optimizations: Optimizations
    ) -> None:
        self.device = backend.device
        self.processor = processor
        self.scheduler = Scheduler(backend, optimizations)

    @property
    def languages(self) -> list[str]:
        """The codes that `source_lang` and `target_lang`, or a speech model's `language`, take."""
        if self.processor.speech is not None:
            return list(self.processor.speech.spec.languages) or ["en"]
        languages = self.processor.tokenizer.spec.languages
        return list(languages.ids) if languages else []

    def generate(self, inputs: Input | Sequence[Input], /, **options: Any) -> Any:
        """The output text; with `num_return_sequences` above 1, a list of texts for each input."""
        items, alone = listed(inputs)
        jobs = self._jobs(items, options, scored=False)
        _report_inputs(jobs)
        return _texts(jobs, calls.run(self.scheduler, jobs), alone)

    async def agenerate(self, inputs: Input | Sequence[Input], /, **options: Any) -> Any:
        """`generate`, without blocking the event loop."""
        import asyncio

        items, alone = listed(inputs)
        jobs = await asyncio.to_thread(self._jobs, items, options, scored=False)
        _report_inputs(jobs)
        return _texts(jobs, await calls.run_async(self.scheduler, jobs), alone)

    def search(
        self, inputs: Input | Sequence[Input], /, *, scored: bool = True, **options: Any
    ) -> Any:
        """For each input, a list of `Hypothesis`, best first.

        If not `scored`, it is as fast as `generate`, and a greedy output's score is 0.
        """
        items, alone = listed(inputs)
        jobs = self._jobs(items, options, scored)
        report_unknown_text([job.request for job in jobs])
        results = calls.run(self.scheduler, jobs)
        return results[0] if alone else results

    def search_each(
        self, inputs: str | Sequence[Input], /, *, scored: bool = True, **options: Any
    ) -> Any:
        """`search`, with a bad input's error in its place instead of raised."""
        if isinstance(inputs, str):
            return self.search_each([inputs], scored=scored, **options)[0]
        (results,) = self.search_blocks([list(inputs)], scored=scored, **options)
        return results

    def search_blocks(
        self, blocks: Iterable[Sequence[Input]], /, *, scored: bool = True, **options: Any
    ) -> Generator[list[Any], None, None]:
        """`search_each` for each list of inputs. It reads one ahead, to keep the batch full."""
        prepared: deque[list[Job | TercetError]] = deque()

        def jobs_of(items: Sequence[Input]) -> list[Job]:
            prepared.append(self._jobs_or_errors(items, options, scored))
            jobs = [job for job in prepared[-1] if isinstance(job, Job)]
            report_unknown_text([job.request for job in jobs])
            return jobs

        running = calls.run_in_blocks(self.scheduler, map(jobs_of, blocks), (InputError,))
        with closing(running):
            for found in map(iter, running):
                yield [next(found) if isinstance(x, Job) else x for x in prepared.popleft()]

    def score(
        self, inputs: Input | Sequence[Input], targets: Input | Sequence[Input], **options: Any
    ) -> Any:
        """For each input, the log-probability of each token of its target."""
        (items, alone), (wanted, _) = listed(inputs), listed(targets)
        if len(items) != len(wanted):
            raise InputError(f"There are {len(items)} inputs but {len(wanted)} targets.")
        requests = self.processor.scoring_requests(items, wanted, options)
        jobs = [Job(request, TargetScoring) for request in self._fitting(requests)]
        _report_inputs(jobs)
        results = calls.run(self.scheduler, jobs)
        return results[0] if alone else results

    def stream(self, text: Input, /, **options: Any) -> Iterator[str]:
        """Pieces of text that add up to what `generate` returns. Closing it stops the work."""
        job = self._stream_job(text, options)
        _report_inputs([job])

        def pieces() -> Iterator[str]:
            with closing(calls.events(self.scheduler, job, self.processor.tokenizer)) as events:
                yield from (event.text for event in events if event.text)
            report_cut_outputs([job.request], [job.future.result()])

        return pieces()

    async def astream(self, text: Input, /, **options: Any) -> AsyncIterator[str]:
        """`stream`, for `async for`."""
        import asyncio

        job = await asyncio.to_thread(self._stream_job, text, options)
        _report_inputs([job])
        events = calls.events_async(self.scheduler, job, self.processor.tokenizer)
        async with aclosing(events):
            async for event in events:
                if event.text:
                    yield event.text
        report_cut_outputs([job.request], [job.future.result()])

    def transcribe(
        self,
        audio: Audio | Sequence[Audio],
        /,
        language: str | Sequence[str | None] | None = None,
        task: str | None = None,
        prompt: str | None = None,
        word_timestamps: bool = False,
        *,
        progress: bool = False,
        **options: Any,
    ) -> Any:
        """A `Transcript` for each recording: a path, a binary file, or an array of 16 kHz samples.

        The language is detected unless it is given here or by the checkpoint. `task` is
        "transcribe", or "translate" for English text. `progress` shows a bar on standard error.
        """
        recordings, alone = listed_audio(audio)
        named = {"language": language, "task": task, "prompt": prompt}
        plan = Plan.of(self.processor, options | named | {"word_timestamps": word_timestamps})
        found = transcription.transcripts(self.scheduler, plan, recordings, progress)
        return found[0] if alone else found

    def stream_segments(self, audio: Audio, /, **options: Any) -> Iterator[Segment]:
        """The segments of `transcribe`, each as soon as it is ready. Closing it stops the work."""
        recordings, alone = listed_audio(audio)
        if not alone:
            raise InputError("stream_segments takes one recording. For several, use transcribe.")
        plan = Plan.of(self.processor, options)

        def segments() -> Iterator[Segment]:
            with closing(transcription.updates(self.scheduler, plan, recordings)) as updates:
                yield from (segment for update in updates for segment in update.segments)

        return segments()

    def close(self) -> None:
        """Release the weights and caches. Calls in progress fail."""
        self.scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _jobs(self, items: Sequence[Any], options: Mapping[str, Any], scored: bool) -> list[Job]:
        requests = self.processor.requests(items, options)
        for request in requests:
            request.is_scored = scored
        return [Job(request, self._begin) for request in self._fitting(requests)]

    def _jobs_or_errors(
        self, items: Sequence[Any], options: dict[str, Any], scored: bool
    ) -> list[Job | TercetError]:
        own_options = options_per_input(options, len(items))
        if not any(own_options):
            self.processor.options(options)  # a bad option is no one input's fault
        entries: list[Job | TercetError] = []
        for item, own in zip(items, own_options, strict=True):
            try:
                entries += self._jobs([unwrap(item)], options | own, scored)
            except InputError as error:
                entries.append(error)
        return entries

    def _fitting(self, requests: Sequence[Request]) -> Sequence[Request]:
        for index, request in enumerate(requests):
            with naming_input(index, len(requests)):
                self.scheduler.check_fits(request)
        return requests

    def _begin(self, request: Request) -> Search:
        strategy = BeamSearch if request.options.num_beams > 1 else GreedySearch
        return strategy(request, self.processor.tokenizer)

    def _stream_job(self, text: Input, options: Mapping[str, Any]) -> Job:
        items, alone = listed(text)
        if not alone:
            raise InputError("stream takes one input. For several, use generate.")
        (job,) = self._jobs(items, options, scored=False)
        if job.request.options.width > 1:
            raise OptionError(
                "stream gives one sequence as it grows, and beams are not settled until the end. "
                "Pass num_beams=1 (the checkpoint's default may be more) and one return sequence."
            )
        return job


class BundleModel(Model):
    processor: BundleProcessor

    def __init__(
        self,
        bundle: Bundle,
        backend: Backend,
        processor: BundleProcessor,
        optimizations: Optimizations,
    ) -> None:
        super().__init__(backend, processor, optimizations)
        self.bundle = bundle


def _texts(jobs: Sequence[Job], results: Sequence[list[Hypothesis]], alone: bool) -> Any:
    report_cut_outputs([job.request for job in jobs], results)
    texts = [
        [hypothesis.text for hypothesis in hypotheses]
        if job.request.options.num_return_sequences > 1
        else hypotheses[0].text
        for job, hypotheses in zip(jobs, results, strict=True)
    ]
    return texts[0] if alone else texts


def _report_inputs(jobs: Sequence[Job]) -> None:
    requests = [job.request for job in jobs]
    report_unknown_text(requests)
    report_truncation(requests)
